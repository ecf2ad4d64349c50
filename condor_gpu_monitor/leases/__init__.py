"""The lease database, and how nodes enforce them."""
