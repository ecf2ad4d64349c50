"""What outlasts a restart of the monitor."""
