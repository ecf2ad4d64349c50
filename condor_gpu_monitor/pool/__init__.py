"""The pool half: it runs wherever `condor_q` does, and reports on jobs and GPUs."""
