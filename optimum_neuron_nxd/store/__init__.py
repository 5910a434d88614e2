"""The export folder and the compile cache."""
