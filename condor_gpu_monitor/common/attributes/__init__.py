"""Writes and reads our ClassAd attributes."""
