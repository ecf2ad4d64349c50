"""Which of an ad's expressions are safe to hand to `classad2`.

Owners write their own ads. Its parser overflows the stack on a long expression, and a few short ones that
each name the one before twice take it years to evaluate.
"""

from __future__ import annotations

import re
from collections.abc import Callable

MOST_CHARACTERS = 256 * 1024
MOST_TERMS = 500  # names and operators, with those of each attribute that it names

_STRING = re.compile(r'"(?:[^"\\]|\\.)*"', re.DOTALL)
_DEFINITION = re.compile(r"\b([a-z_]\w*)\s*=(?![=?!])")
_LITERAL = re.compile(r"\b(?:\d+(?:\.\d*)?(?:e[+-]?\d+)?|true|false|undefined)\b")
_TERM = re.compile(r"\w+|[^\w\s;,)\]}]")
# These evaluate text, run a pattern, or make a result far larger than their arguments.
_UNBOUNDED = re.compile(r"eval\w*|\w*regexp\w*|replace(?:all)?|countmatches|debug|'")


def needed_for(name: str, source_of: Callable[[str], str | None]) -> set[str] | None:
    """The lower-case `name` and the attributes that evaluating it reads; None if that isn't safe."""
    needed, pending, terms, characters = set(), [name], 0, 0
    while pending:
        name = pending.pop()
        source = source_of(name)
        if source is None:
            continue
        needed.add(name)
        characters += len(source)
        if characters > MOST_CHARACTERS or source.count('\\"') > MOST_TERMS:
            return None
        bare = _LITERAL.sub(" ", _STRING.sub(" ", source).lower())
        found = _TERM.findall(_DEFINITION.sub(" ", bare))
        terms += len(found)
        if terms > MOST_TERMS or any(map(_UNBOUNDED.fullmatch, found)):
            return None
        if set(_DEFINITION.findall(bare)).intersection(found) or "/*" in bare or "//" in bare:
            return None  # A nested ad names its own members, or a comment hides quotes from this count.
        pending += found
    return needed
