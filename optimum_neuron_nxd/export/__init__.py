"""From a checkpoint to compiled graphs, and the proof that they are right."""
