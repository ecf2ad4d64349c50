"""Plain text tables."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from unicodedata import category


def printable(text: str) -> str:
    """Users' text with its control characters spelled out, so that it can't steer a terminal."""
    if text.isprintable():
        return text
    return "".join(
        c if c.isprintable() or category(c) == "Zs" else c.encode("unicode_escape").decode() for c in text
    )


def format_table(header: Sequence[str], rows: Iterable[Sequence[str]], right: Collection[int] = ()) -> str:
    """Format rows in aligned columns. The columns numbered in `right` align to the right."""
    lines = [row if "".join(row).isprintable() else list(map(printable, row)) for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines)]
    form = "  ".join(
        f"{{:{'>' if number in right else '<'}{width or ''}}}" for number, width in enumerate(widths)
    )
    return "\n".join(form.format(*line).rstrip() for line in lines)
