"""XLA on the host, with one virtual core per rank."""
