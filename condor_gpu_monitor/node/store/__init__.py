"""The node's history of samples and finished runs, in SQLite."""
