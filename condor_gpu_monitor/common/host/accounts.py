"""The accounts of this machine. Each call may block on the site's directory service."""

from __future__ import annotations

import pwd


def is_account(name: str) -> bool:
    try:
        return bool(pwd.getpwnam(name))
    except (KeyError, ValueError):
        return False


def account_names() -> list[str]:
    """The names of this machine's accounts. A directory service may list only some of them."""
    return [entry.pw_name for entry in pwd.getpwall()]
