"""Puts known loads on a real GPU, and holds our figures against them and against nvidia-smi."""
