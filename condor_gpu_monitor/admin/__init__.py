"""An admin's tools: `configure`, `diagnose` and `selftest`."""
