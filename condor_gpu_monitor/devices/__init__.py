"""GPU sources: each `source_*.py` module reads one family of devices. See `protocol`."""
