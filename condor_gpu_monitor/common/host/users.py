"""Users and groups. Each call may block on the site's directory service."""

from __future__ import annotations

import os
import sys

if sys.platform != "win32":
    import pwd


def user_name(uid: int) -> str:
    """The user's name, or the uid as text for a user without one."""
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)


def person() -> str:
    """The name of the user who runs this command. Under sudo, it is the one who ran sudo."""
    return (os.getuid() == 0 and os.environ.get("SUDO_USER")) or user_name(os.getuid())


def is_root() -> bool:
    return sys.platform != "win32" and os.geteuid() == 0


def may_act_for(uid: int) -> bool:
    """Whether this process is that user or root.

    Always true on Windows, which has no uids and refuses the act itself.
    """
    return sys.platform == "win32" or os.geteuid() in (0, uid)


def is_in_group(name: str, gid: int) -> bool:
    """Whether the user belongs to the group. False for an unknown user."""
    try:
        return gid in os.getgrouplist(name, pwd.getpwnam(name).pw_gid)
    except KeyError:
        return False


def is_account(name: str) -> bool:
    try:
        return bool(pwd.getpwnam(name))
    except (KeyError, ValueError):
        return False


def account_names() -> list[str]:
    """The names of this machine's accounts. A directory service may list only some of them."""
    return [entry.pw_name for entry in pwd.getpwall()]
