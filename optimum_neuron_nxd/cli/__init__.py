"""Flags to calls. Nothing heavy is imported until a command runs."""
