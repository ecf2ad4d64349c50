"""GPU-hours over a period."""
