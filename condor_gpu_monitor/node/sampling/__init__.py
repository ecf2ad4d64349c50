"""Readings from the drivers, on a deadline."""
