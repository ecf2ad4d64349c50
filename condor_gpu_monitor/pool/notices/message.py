"""A notice, and the mail message that is made from it."""

from __future__ import annotations

from typing import Any, NamedTuple


class Notice(NamedTuple):
    template: str
    whose: str  # the owner that it is about
    to: str | None  # None if they have no valid address
    facts: dict[str, Any]  # the template's variables


class Message(NamedTuple):
    """One mail message.

    The subject is one line, and neither it nor a line of the body has a control character.
    """

    to: str
    subject: str
    body: str
    written: float  # Unix time
    id: str  # its Message-ID, which is the same at each try
