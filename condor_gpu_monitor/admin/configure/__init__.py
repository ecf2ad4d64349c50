"""Our HTCondor drop-ins."""
