"""Turns readings and job runs into usage figures. It does no I/O and reads no clock."""
