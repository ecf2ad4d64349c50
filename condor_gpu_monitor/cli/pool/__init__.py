"""The commands of the pool half: `report` and `notify`."""
