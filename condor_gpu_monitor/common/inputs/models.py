"""The short names by which people's sheets mean a GPU model or a slice."""

from __future__ import annotations

import re
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import NamedTuple


def words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", name.lower()) or [name]


@lru_cache(maxsize=1024)
def board_of(model: str | None) -> str | None:
    """A slice's model may end in its profile."""
    return re.split(" MIG ", model, maxsplit=1, flags=re.IGNORECASE)[0] if model else None


class ModelPattern(NamedTuple):
    model: str  # in lower case; * is any
    profile: str | None

    @classmethod
    def of(cls, model: str, profile: str = "") -> ModelPattern:
        """A slice may also be named as `report usage --by model` names it."""
        model, profile = " ".join(model.lower().split()), profile.lower()
        named = re.fullmatch(r"(.*?)(?:^| )(?:mig )?((?:\dc\.)?\dg\.\d+gb\S*)", model[:200])
        if named:
            model, profile = named[1] or "*", profile or named[2]
        return cls("*" if model == "default" else model, re.sub(r"^mig[ -]", "", profile) or None)

    @property
    def precedence(self) -> tuple[bool, int]:
        """The least goes first: a profile before a model, and a longer name before a shorter."""
        return not self.profile, -len(self.model.replace("*", ""))

    def matches(self, model: str | None, profile: str | None) -> bool:
        if self.profile and self.profile != (profile or "").lower():
            return False
        board = (board_of(model) or "").lower()
        if "*" in self.model:
            return fnmatchcase(board, "*" + self.model.replace("[", "[[]"))
        # Whole words, so that A10 is not A100, and in order, so that A100 80GB is A100-SXM4-80GB.
        remaining = iter(words(board))
        return all(word in remaining for word in words(self.model))
