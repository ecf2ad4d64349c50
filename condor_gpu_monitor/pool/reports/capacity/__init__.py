"""Whether the pool has too few GPUs or too many, and of which model."""
