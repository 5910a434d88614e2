"""Requests, cache slots, scheduling and stopping."""
