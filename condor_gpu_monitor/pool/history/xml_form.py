"""Ads from `condor_history -xml`."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any
from xml.etree.ElementTree import Element, ParseError, fromstring

from condor_gpu_monitor.pool.ads.classads import Ad, AdParser
from condor_gpu_monitor.pool.history.forms import Damage

_AD_TAG = re.compile(r"</?c>")
# HTCondor writes these as they are, and XML allows none.
_CONTROL = re.compile(r"[\0-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")


def xml_ads(blocks: Iterator[str], parser: AdParser, damage: Damage) -> Iterator[Ad]:
    """Each ad is parsed alone: files may be joined, and no entity of a DOCTYPE is ever expanded."""
    rest, bad = "", 0
    for block in blocks:
        content, begin, depth, position = rest + block, 0, 0, 0
        for tag in _AD_TAG.finditer(content):
            if tag[0] == "<c>":
                begin, depth = begin if depth else tag.start(), depth + 1
            elif depth and not (depth := depth - 1):
                position = tag.end()
                try:
                    fields = _value(fromstring(_CONTROL.sub("\ufffd", content[begin:position])))
                except (ParseError, ValueError, RecursionError):
                    bad += 1
                else:
                    yield parser.from_json(fields)
        rest = content[position:]
        damage.check_size(len(rest))
    if bad:
        damage.add(f": {bad} record(s) are not valid XML, and are left out", bad)
    if "</classads>" not in rest:
        damage.add(" is truncated, and its last record is left out")


def _value(element: Element) -> Any:
    """As `-json` gives it."""
    tag, content = element.tag, element.text or ""
    if tag == "c":
        return {member.get("n", ""): _value(member[0]) for member in element if len(member)}
    if tag == "l":
        return [_value(item) for item in element]
    if tag in ("i", "r"):
        return int(content) if tag == "i" else float(content)
    if tag == "b":
        return element.get("v") in ("t", "true")
    return content if tag == "s" else f"/Expr({content})/" if tag == "e" else None
