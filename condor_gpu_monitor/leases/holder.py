"""Who holds a lease: one rule, in Python for the reports and as ClassAd expressions for the startds.

A job's history has its owner without a domain, so the rule ignores domains. It ignores case too.
"""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

from condor_gpu_monitor.common.attributes.text import plain, quoted
from condor_gpu_monitor.common.names import group_key, owner_key


class Holder(NamedTuple):
    """A lease's owner and group, or a job's. What is not known is empty."""

    user: str
    group: str

    def includes(self, job: Holder) -> bool:
        return bool(job.user and job.user == self.user) or self.group in job.groups

    @property
    def groups(self) -> list[str]:
        """The group and its parent groups."""
        parts = self.group.split(".") if self.group else []
        return [".".join(parts[:depth]) for depth in range(1, len(parts) + 1) if parts[0] or depth > 1]

    @property
    def precedence(self) -> tuple[bool, int, str, str]:
        """The order in which jobs fill leases: an owner's, then a subgroup's, then its parent group's."""
        return bool(self.group), -self.group.count("."), self.user, self.group

    def includes_job(self) -> str:
        """The expression of `includes` for a slot's TARGET."""
        user = _user_in("TARGET.User")
        if not self.group:
            return _equals(user, self.user)
        named = _begins('strcat(toLower(TARGET.AcctGroup), ".")', f"{self.group}.")
        implied = self._in_group("TARGET.AccountingGroup", user, _user_in("TARGET.AcctGroupUser"))
        in_group = f"ifThenElse(size(TARGET.AcctGroup) > 0 =?= true, {named}, {implied})"
        return f"{_equals(user, self.user)} || {in_group}"

    def includes_claim(self) -> str:
        """The expression of `includes` for whoever has claimed the slot."""
        user = _user_in("MY.RemoteUser")
        in_group = [self._in_group("MY.AccountingGroup", user)] if self.group else []
        return " || ".join([_equals(user, self.user), *in_group])

    def _in_group(self, attribute: str, *users: str) -> str:
        """An expression for whether an AccountingGroup (GROUP.USER, or one of the two) is in this group."""
        name = _user_in(attribute)
        forms = [_begins(name, f"{self.group}."), *[_equals(name, self.group)] * ("." not in self.group)]
        return " && ".join([f"({' || '.join(forms)})", *(f"{name} =!= {user}" for user in users)])


@lru_cache(maxsize=1 << 14)
def holder(owner: str | None, group: str | None) -> Holder:
    return Holder(owner_key(owner), group_key(group))


def _user_in(attribute: str) -> str:
    return f'toLower(splitUserName({attribute} ?: "")[0])'


def _equals(expression: str, text: str) -> str:
    """An expression that compares with the text. It is false for text that an ad can't hold as it is."""
    return f"{expression} =?= {quoted(text)}" if text and plain(text) == text else "false"


def _begins(expression: str, text: str) -> str:
    return _equals(f"substr({expression}, 0, {len(text.encode())})", text)
