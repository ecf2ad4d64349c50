"""Rows as text, CSV or JSON."""
