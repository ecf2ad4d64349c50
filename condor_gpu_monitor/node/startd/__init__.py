"""Talks to HTCondor on the node: its configuration, tools, cron protocol, logs and files."""
