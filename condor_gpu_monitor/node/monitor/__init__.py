"""The resident monitor: its loop, deadlines, restart state and post-job hook."""
