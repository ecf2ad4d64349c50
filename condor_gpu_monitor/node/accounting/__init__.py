"""Readings and job runs in, usage out. No I/O and no clock."""
