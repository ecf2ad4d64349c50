"""The pool as it is now."""
