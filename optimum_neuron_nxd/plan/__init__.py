"""Which graphs a model needs."""
