"""The pool at a glance: each GPU node, from the collector."""
