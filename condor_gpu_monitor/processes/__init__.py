"""From a pid to its job run."""
