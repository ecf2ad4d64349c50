"""The commands `configure`, `diagnose` and `selftest`."""
