"""Accounting groups in job and slot ads."""

from __future__ import annotations


def group_of(accounting_group: str | None, *users: str | None) -> str | None:
    """The group in an `AccountingGroup`, which is group.user, or only the user; None if it names none.

    Both parts may have dots, so `users` are the names that the second may be, likeliest first.
    """
    if not accounting_group:
        return None
    name = accounting_group.partition("@")[0]
    for user in filter(None, users):
        user = user.partition("@")[0].lower()
        if f".{name.lower()}".endswith(f".{user}"):
            return name[: -len(user) - 1] or None
    return name.rpartition(".")[0] or name or None
