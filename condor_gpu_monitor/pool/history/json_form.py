"""Ads from `condor_history -json` and `-jsonl`, and from condor_adstash's documents."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from condor_gpu_monitor.common.errors import UserError
from condor_gpu_monitor.pool.ads.classads import UNEVALUATED, Ad, AdParser
from condor_gpu_monitor.pool.history.forms import FORMS, Damage

_BETWEEN_OBJECTS = re.compile(r"[\s,\[\]]*")
_NEXT_OBJECT = re.compile(r'\n\{\s*"')
_OF_A_JOB = {"clusterid", "globaljobid", "jobstatus", "remotewallclocktime"}
_DETAIL = "gpusdetailusage"
_OF_ADSTASH = {"_id", "RecordTime", "ScheddName", _DETAIL, "gpuscoverageusage", "gpusaverageusage"}
_NUMERIC = re.compile(
    r"gpus(\w*average|coverage|energy|memory)usage|\w+(date|time|starts|gpus|provisioned|mb0)"
)


def json_ads(blocks: Iterator[str], parser: AdParser, damage: Damage) -> Iterator[Ad]:
    count = bad = 0
    for fields in _objects(blocks, damage):
        ad = _job_ad(fields, parser) if isinstance(fields, dict) else {}
        if ad.keys() & _OF_A_JOB and not isinstance(ad.get("clusterid"), str):
            count += 1
            yield ad
        elif count:
            bad += 1
        elif fields is None:
            raise UserError(f"{damage.name}: record 1 is not valid JSON")
        elif ad.keys() & _OF_A_JOB:
            raise UserError(f"{damage.name}: record 1 has its numbers in quotes; give {FORMS}")
        else:
            raise UserError(f"{damage.name}: record 1 is not a job ad")
    if bad:
        damage.add(f": {bad} record(s) are not valid JSON or not job ads, and are left out", bad)


def _objects(blocks: Iterator[str], damage: Damage) -> Iterator[Any]:
    """None for one that isn't valid."""
    decode = json.JSONDecoder(strict=False).raw_decode
    rest = ""
    for block in blocks:
        content, position = rest + block, 0
        while True:
            position = _BETWEEN_OBJECTS.match(content, position).end()  # type: ignore[union-attr]
            try:
                fields, position = decode(content, position)
            except (ValueError, RecursionError):
                following = _NEXT_OBJECT.search(content, position)
                if not following:
                    break  # The next block may complete it.
                fields, position = None, following.start()
            yield fields
        rest = content[position:]
        damage.check_size(len(rest))
    if rest:
        damage.add(": its last record is truncated or invalid, and is left out")


def _job_ad(fields: dict[str, Any], parser: AdParser) -> Ad:
    if isinstance(fields.get("_source"), dict):
        fields = {"_id": None, **fields["_source"]}  # as Elasticsearch gives a document back
    ad = parser.from_json(fields)
    if not _OF_ADSTASH.isdisjoint(fields):
        _restore(ad, fields, parser)
    return ad


def _restore(ad: Ad, document: dict[str, Any], parser: AdParser) -> None:
    """condor_adstash turns what it doesn't know into text of 256 characters, or flattens it."""
    for name, value in list(ad.items()):
        if name.endswith(UNEVALUATED) and str(value).lower() in ("undefined", "error"):
            del ad[name]
        elif type(value) is str and _NUMERIC.fullmatch(name):
            with suppress(ValueError):
                ad[name] = float(value)
    members = {
        name.partition(".")[2]: value
        for name, value in document.items()
        if name.lower().startswith(f"{_DETAIL}.")
    }
    if members:
        ad[_DETAIL] = members
    elif type(ad.get(_DETAIL)) is str:
        source, cut = ad[_DETAIL], ad[_DETAIL].endswith("...")
        detail = parser.value_of(_closed(source) if cut else source)
        if isinstance(detail, dict):
            ad[_DETAIL] = {**detail, "Cut": cut}


def _closed(source: str) -> str:
    """A nested ad that was cut short, up to its last whole member."""
    closers, whole = "", "[]"
    for mark in re.finditer(r'"[^"]*"?|[\[\]{};]', source[:1024]):
        if mark[0] in "[{":
            closers = "]}"[mark[0] == "{"] + closers
        elif mark[0] in "]}":
            closers = closers[1:]
        elif mark[0] == ";":
            whole = source[: mark.start()] + closers
    return whole
