"""Checks that follow the way from the driver to the job ad. One module for each group."""
