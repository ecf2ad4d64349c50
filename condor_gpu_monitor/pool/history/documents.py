"""A job ad from a JSON document, which may have passed through condor_adstash or another exporter.

Those write numbers as text, dates in milliseconds and nested ads as dotted names. So each attribute whose
type we know is brought back to that type.
"""

from __future__ import annotations

import json
import re
from contextlib import suppress
from typing import Any

import msgspec

from condor_gpu_monitor.common.attributes import declared
from condor_gpu_monitor.common.attributes.reading import Detail, number
from condor_gpu_monitor.pool.ads.classads import UNEVALUATED, Ad, AdParser
from condor_gpu_monitor.pool.history.job_ad import DATE_ATTRIBUTES, SOURCE_ATTRIBUTES

_DETAIL = declared.DETAIL.key
_DETAIL_MEMBERS = {name.lower(): name for name in Detail.__struct_encode_fields__}
_NOT_TEXT = {
    *(name for name, kind in SOURCE_ATTRIBUTES.items() if kind in (float, bool)),
    *(it.key for it in declared.JOB_ATTRIBUTES if it.type in (declared.REAL, declared.INTEGER)),
}
_MILLISECONDS = 1e12  # in 2001, where seconds would be in the year 33658
_SURROGATE = re.compile("[\ud800-\udfff]")
_CUT = "..."  # An older condor_adstash ends text so after 256 characters.


def ad_from_document(document: dict[str, Any], parser: AdParser) -> Ad:
    """`document` is an ad's fields, or a search hit that has them under `_source`."""
    if isinstance(document.get("_source"), dict):
        document = document["_source"]
    try:
        ad = parser.from_json(_without_surrogates(document))
    except RecursionError:
        return {}
    for name, value in list(ad.items()):
        if type(value) is str:
            if name in _NOT_TEXT:
                ad[name] = value = _parsed(value)
            elif name.endswith(UNEVALUATED) and value.lower() in ("undefined", "error"):
                del ad[name]
        if name in DATE_ATTRIBUTES and (number(value) or 0) >= _MILLISECONDS:
            ad[name] = value // 1000
    if type(ad.get(_DETAIL)) is str:
        is_cut = ad[_DETAIL].endswith(_CUT)
        detail = parser.value_of(_whole_members(ad[_DETAIL]) if is_cut else ad[_DETAIL])
        if isinstance(detail, dict):
            ad[_DETAIL] = {**detail, "Cut": is_cut}
    elif _DETAIL not in ad:
        dotted = (name.lower().partition(".") + (value,) for name, value in document.items() if "." in name)
        members = {
            _DETAIL_MEMBERS[member]: _parsed(value) if type(value) is str else value
            for parent, _, member, value in dotted
            if parent == _DETAIL and member in _DETAIL_MEMBERS
        }
        parser.unreadable += type(members.get("Devices")) is str
        if members:
            ad[_DETAIL] = members
    return ad


def _without_surrogates(document: dict[str, Any]) -> Any:
    """Replaces each half of a surrogate pair, as which Python's exporters write a byte that isn't UTF-8."""
    try:
        msgspec.json.encode(document)
    except UnicodeEncodeError:
        return json.loads(_SURROGATE.sub("\ufffd", json.dumps(document, ensure_ascii=False)))
    return document


def _parsed(text: str) -> Any:
    """The number, boolean or list that `text` spells, or else `text` itself."""
    with suppress(ValueError, RecursionError):
        value = json.loads(text.lower() if text in ("True", "False") else text)
        return text if value is None else value
    return text


def _whole_members(source: str) -> str:
    """The source of a nested ad that was cut short, closed after its last whole member."""
    closers, whole = "", "[]"
    for mark in re.finditer(r'"[^"]*"?|[\[\]{};]', source[:1024]):
        if mark[0] in "[{":
            closers = "]}"[mark[0] == "{"] + closers
        elif mark[0] in "]}":
            closers = closers[1:]
        elif mark[0] == ";":
            whole = source[: mark.start()] + closers
    return whole
