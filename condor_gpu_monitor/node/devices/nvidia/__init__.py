"""NVIDIA GPUs and MIG slices."""
