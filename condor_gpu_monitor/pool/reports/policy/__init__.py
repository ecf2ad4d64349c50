"""`report policy`: the idle policy, replayed over past runs."""
