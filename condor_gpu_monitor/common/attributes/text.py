"""Python values as ClassAd text."""

from __future__ import annotations

import math
from collections.abc import Mapping

_LONGEST_STRING = 300
# HTCondor's two ad syntaxes read escapes differently, and an ad passes through both. So none is written.
_STAND_INS = {ord('"'): "'", ord("\\"): "/"}


class Expression:
    """ClassAd source that we wrote ourselves."""

    def __init__(self, source: str) -> None:
        self.source = source


def plain(text: str) -> str:
    """`text` with only characters that every ClassAd parser takes as they are."""
    text = text.translate(_STAND_INS)
    return text if text.isprintable() else "".join(c if c.isprintable() else "?" for c in text)


def quoted(text: str) -> str:
    return f'"{plain(text)}"'


def literal(value: object) -> str:
    """`value` as a ClassAd literal.

    None is undefined, a mapping is a nested ad without its undefined members, and a sequence is a list.
    """
    if isinstance(value, float):
        return repr(value) if math.isfinite(value) else "undefined"
    if isinstance(value, str):
        return quoted(value[:_LONGEST_STRING])
    if isinstance(value, int):
        return str(value).lower()
    if isinstance(value, dict):
        return "[ " + "; ".join([f"{k} = {literal(v)}" for k, v in value.items() if v is not None]) + " ]"
    if isinstance(value, (list, tuple)):
        return "{ " + ", ".join(map(literal, value)) + " }"
    return value.source if isinstance(value, Expression) else "undefined"


def lines(attributes: Mapping[str, object]) -> str:
    return "".join([f"{name} = {literal(value)}\n" for name, value in attributes.items()])
