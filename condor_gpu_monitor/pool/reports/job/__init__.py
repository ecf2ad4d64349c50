"""The figures of one job or of a sweep, with advice, and the watch on running jobs."""
