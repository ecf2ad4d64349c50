"""Runs the monitor's actions, and logs them."""
