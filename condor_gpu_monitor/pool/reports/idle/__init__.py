"""Idle GPUs, now and over a period."""
