"""The `lease` command."""
