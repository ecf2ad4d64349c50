"""Carries figures to job and slot ads."""
