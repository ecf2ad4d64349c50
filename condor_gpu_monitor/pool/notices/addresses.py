"""Whom to mail. Owners write their own ads, so only a plain address is taken from one."""

from __future__ import annotations

import re
from typing import Any

from condor_gpu_monitor.pool.ads.queries import knob

# Narrower than the standard: a mailer may read one of - + | / % ! as an option, a file or a route.
_LABEL = r"[A-Za-z0-9][A-Za-z0-9_-]{0,62}"
_ADDRESS = re.compile(rf"\w[\w+'=-]*(\.[\w+'=-]+)*@{_LABEL}(\.{_LABEL})*", re.ASCII)
_LONGEST = 254


def address_of(name: Any, uid_domain: Any = None) -> str | None:
    """`name` with a domain, chosen as HTCondor does; None unless that makes one valid address.

    `uid_domain` is the job's `UidDomain`.
    """
    if type(name) is not str:
        return None
    name = name.strip()
    if "@" in name:
        return name if _is_valid(name) else None
    # A job's bad UidDomain must not keep the word from its owner.
    of_job = uid_domain if type(uid_domain) is str and _is_valid(f"user@{uid_domain}") else None
    address = f"{name}@{knob('EMAIL_DOMAIN') or of_job or knob('UID_DOMAIN') or ''}"
    return address if _is_valid(address) else None


def _is_valid(address: str) -> bool:
    return len(address) <= _LONGEST and bool(_ADDRESS.fullmatch(address))
