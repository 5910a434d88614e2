"""Finding and reading a checkpoint's configuration and weights."""
