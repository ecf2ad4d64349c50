"""Past runs, from history files and schedds."""
