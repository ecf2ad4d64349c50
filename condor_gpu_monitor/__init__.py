"""Per-job GPU accounting for HTCondor."""

__version__ = "0.3.0"
