"""The one exception that commands turn into a message."""


class UserError(Exception):
    """A failure whose message names its cause. The command prints it and exits 1."""
