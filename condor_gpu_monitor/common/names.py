"""How names of machines, owners, groups, projects and GPU models are compared.

Each `*_key` function returns a string that is equal for two spellings of one name. Keys are for joining and
grouping; show people the name itself.
"""

from __future__ import annotations

import re
import string
from collections.abc import Iterable
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import NamedTuple

# ClassAds ignore the case of these letters alone, and leases are enforced by ClassAd expressions.
_ASCII_LOWER = str.maketrans(string.ascii_uppercase, string.ascii_lowercase)
_BRANDS = {"nvidia", "tesla", "geforce", "amd", "instinct", "radeon", "intel", "gpu"}
_SLICE = re.compile(r"(.*?)(?:^|[ _:/(-]+)(?:mig[ _-]*)?((?:\dc\.)?\dg[._]\d+gb[^\s)]*)\)?")
_MEMORY_SIZE = re.compile(r"\d+gb")
_LONGEST_MODEL = 200  # characters that are compared


def owner_key(owner: str | None) -> str:
    """The account's name in lower case, without its domain."""
    return (owner or "").partition("@")[0].translate(_ASCII_LOWER)


def group_key(group: str | None) -> str:
    """The accounting group in lower case, as the negotiator compares it."""
    return (group or "").translate(_ASCII_LOWER)


def project_key(project: str | None) -> str:
    """The project's name in lower case, with single spaces."""
    return " ".join((project or "").casefold().split())


def machine_key(machine: str) -> str:
    """The host's name in lower case, without its domain. An IP address is kept whole.

    Hosts of one name in two domains share a key; `same_machine` tells them apart.
    """
    host = machine.lower()
    return host if host.replace(".", "").isdigit() else host.partition(".")[0]


def same_machine(one: str, other: str) -> bool:
    """Whether the names are equal, or one is the other with more of its domain. Case is ignored."""
    shorter, longer = sorted((f"{name.lower().rstrip('.')}." for name in (one, other)), key=len)
    return longer.startswith(shorter)


@lru_cache(maxsize=1 << 15)
def gpu_key(machine: str, gpu_id: str) -> tuple[str, str]:
    """The machine's key and the GPU's id in lower case, with a full UUID cut to HTCondor's short form."""
    is_full_uuid = re.fullmatch(r"GPU-[0-9a-f]{8}-[0-9a-f-]{27}", gpu_id, re.IGNORECASE)
    return machine_key(machine), (gpu_id[:12] if is_full_uuid else gpu_id).lower()


@lru_cache(maxsize=1024)
def board_of(model: str | None) -> str | None:
    """The model's name without the MIG profile that ends a slice's name."""
    return re.split(" MIG ", model, maxsplit=1, flags=re.IGNORECASE)[0] if model else None


def model_words(model: str) -> list[str]:
    """The words of a model's name in lower case, without brands unless it has nothing else.

    A memory size is one word, such as 80gb, however it was written.
    """
    text = re.sub(r"(?<![^\W_])(\d{1,3}) ?g(?:i?b)?(?![^\W_])", r"\1gb", model[:_LONGEST_MODEL].lower())
    words = re.findall(r"[^\W_]+", re.sub(r"\((r|tm)\)", " ", text))
    return [word for word in words if word not in _BRANDS] or words or [model]


@lru_cache(maxsize=1024)
def model_key(model: str | None) -> str:
    """The board's name without brands, case, spaces or punctuation. For short names, use `ModelPattern`."""
    return "".join(model_words(board_of(model) or ""))


class ModelPattern(NamedTuple):
    """A model or a MIG slice as a person names it, such as `A100 80GB`, `RTX4090` or `a100_1g.10gb`."""

    model: str  # in lower case; * is any
    profile: str | None

    @classmethod
    def of(cls, model: str, profile: str = "") -> ModelPattern:
        """The pattern for a typed name, which may end in a MIG profile."""
        model, profile = " ".join(model.lower().split()), profile.lower()
        if named := _SLICE.fullmatch(model[:_LONGEST_MODEL]):
            model, profile = named[1] or "*", profile or named[2]
        profile = re.sub(r"^mig[ _-]", "", profile).replace("g_", "g.")
        return cls("*" if model == "default" else model, profile or None)

    @property
    def key(self) -> tuple[str, str | None]:
        """A key that is equal for two spellings of one pattern."""
        return self.model if "*" in self.model else model_key(self.model), self.profile

    @property
    def precedence(self) -> tuple[bool, int]:
        """A sort key that puts a profile before a model, and a longer name before a shorter."""
        return not self.profile, -len(self.key[0].replace("*", ""))

    def matches(self, model: str | None, profile: str | None) -> bool:
        """Whether this names a GPU of that model, as its driver spells it, and that MIG profile."""
        return self.matched_words(model, profile) is not None

    def matched_words(self, model: str | None, profile: str | None) -> frozenset[str] | None:
        """The words of the GPU's model that this pattern names, or None if it doesn't name that GPU.

        The pattern must consist of whole words of the model, in any order and with or without spaces, so
        A10 is not A100. It may add a memory size where the model's name has none, as in `T4 16GB`.
        """
        if self.profile and self.profile != (profile or "").lower():
            return None
        board = board_of(model) or ""
        if "*" in self.model:
            fits = fnmatchcase(board.lower(), "*" + self.model.replace("[", "[[]"))
            return frozenset(word for word in model_words(board) if word in self.model) if fits else None
        return _matched_words(self.model, board)


def best_match(
    patterns: Iterable[ModelPattern], model: str | None, profile: str | None
) -> ModelPattern | None:
    """The pattern that names the GPU most exactly, or None if none names it."""
    return next(iter(ranked_matches(patterns, model, profile)), None)


def ranked_matches(
    patterns: Iterable[ModelPattern], model: str | None, profile: str | None
) -> list[ModelPattern]:
    """The patterns that name the GPU: first those with a profile, then those with more of its words."""
    ranks = {}
    for pattern in patterns:
        if (words := pattern.matched_words(model, profile)) is not None:
            named = len("".join(words - _BRANDS))
            unconfirmed = "*" not in pattern.model and len(pattern.key[0]) > len("".join(words))
            ranks[pattern] = not pattern.profile, -named, unconfirmed, pattern.precedence, pattern.model
    return sorted(ranks, key=ranks.__getitem__)


@lru_cache(maxsize=1 << 14)
def _matched_words(pattern: str, board: str) -> frozenset[str] | None:
    known = {*model_words(board), *_BRANDS.intersection(re.findall(r"[a-z]+", board.lower()))}
    # Drivers name the SXM boards from Hopper on by no form factor, as in "NVIDIA H100 80GB HBM3".
    if not known & {"pcie", "nvl"} and any(re.fullmatch(r"[hb]\d00", word) for word in known):
        known.add("sxm6" if known & {"b200", "b300"} else "sxm5")
    if any(word.startswith("sxm") for word in known):
        known.add("sxm")
    wanted = model_words(pattern)
    if not any(map(_MEMORY_SIZE.fullmatch, known)):
        wanted = [word for word in wanted if not _MEMORY_SIZE.fullmatch(word)] or wanted
    text = "".join(wanted)
    spelled: dict[int, frozenset[str]] = {0: frozenset()}  # the words that spell each prefix of the text
    for start in range(len(text)):
        for word in sorted(known) if start in spelled else ():
            if word and text.startswith(word, start):
                spelled.setdefault(start + len(word), spelled[start] | {word})
    return spelled.get(len(text))
