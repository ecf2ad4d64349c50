"""Users and groups. Each call may block on the site's directory service."""

from __future__ import annotations

import os
import sys

if sys.platform != "win32":
    import pwd


def user_name(uid: int) -> str:
    """The number itself, for a user without a name."""
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)


def person() -> str:
    """Who runs this command. Under sudo, that is of more use in a log than root is."""
    return (os.getuid() == 0 and os.environ.get("SUDO_USER")) or user_name(os.getuid())


def is_root() -> bool:
    return sys.platform != "win32" and os.geteuid() == 0


def may_act_for(uid: int) -> bool:
    """As that user, or root. Windows has no uids, and refuses the act itself."""
    return sys.platform == "win32" or os.geteuid() in (0, uid)


def is_in_group(name: str, gid: int) -> bool:
    """False for an unknown user."""
    try:
        return gid in os.getgrouplist(name, pwd.getpwnam(name).pw_gid)
    except KeyError:
        return False
