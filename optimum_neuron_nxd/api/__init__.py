"""transformers' conventions over the engine."""
