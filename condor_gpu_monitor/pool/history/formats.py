"""Job ads from the text of a history file, or of condor_history's output with -long, -json or -xml."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Iterable, Iterator
from itertools import chain
from typing import Any
from xml.etree.ElementTree import Element, ParseError, fromstring

import msgspec

from condor_gpu_monitor.common.attributes.reading import number, read
from condor_gpu_monitor.common.errors import UserError
from condor_gpu_monitor.pool.ads.classads import JSON_ERRORS, Ad, AdParser, TwoAdsInOne
from condor_gpu_monitor.pool.history.documents import ad_from_document
from condor_gpu_monitor.pool.history.job_ad import JobAd, is_job_ad

FORMATS = "a history file, or the output of condor_history with -long, -json, -jsonl or -xml"
MAX_RECORD = 16 * 1024 * 1024  # characters
# A file that starts with this many other records is refused without reading the rest.
MAX_LEADING_OTHERS = 1000

_STARTS_AS_JSON = re.compile(r"[\[\s]*(\{\s*[\"}]|\]|$)|\{")
_BETWEEN_OBJECTS = re.compile(r"[\s,\[\]]*")
_NEXT_OBJECT = re.compile(r'\n\{\s*"')

_ATTRIBUTE = re.compile(r"^[ \t]*(\w+)[ \t]*=", re.ASCII | re.MULTILINE)
_BANNER = re.compile(r"\n\*\*\*(.*)(?=\n)")
_BANNER_OR_EMPTY_LINE = re.compile(r"\n(?:\*\*\*(.*)|[ \t]*)(?=\n)")
# An epoch file also has ads of file transfers and of shadows' starts, under other banners.
_BANNER_OF_A_JOB_AD = re.compile(r"\s*(?:EPOCH\b|\w+\s*=|$)", re.IGNORECASE)

_XML_AD_TAG = re.compile(r"</?c>")
# HTCondor writes these as they are, and XML allows none.
_XML_CONTROL = re.compile(r"[\0-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")

_decode_job_ad = msgspec.json.Decoder(JobAd).decode


class JobAdParser(AdParser):
    """Reads the `wanted` attributes for a `JobAd`, and the `extra` ones, which its caller reads itself."""

    def __init__(self, wanted: Iterable[str], extra: Collection[str]) -> None:
        super().__init__([*wanted, *extra])
        self._has_extra = bool(extra)

    def job_from_text(self, record: str) -> Ad | JobAd:
        """As `from_text`. With no extra attributes, an ad of literals comes as the quicker `JobAd`."""
        document = self.as_json(record)
        try:
            job = None if self._has_extra else _decode_job_ad(document)
        except JSON_ERRORS:
            job = None
        if job and job.cluster is not None and job.ad_type in (None, "Job"):
            return job
        return self.from_text(record, document)


class FileParser:
    """Parses the file `name`. Afterwards `gaps` say what it lacks, and `damaged` counts unusable records."""

    def __init__(self, name: str, parser: JobAdParser) -> None:
        self.name, self._parser = name, parser
        self.gaps: list[str] = []
        self.damaged = 0
        self.is_empty = True  # of records

    def job_ads(self, blocks: Iterator[str]) -> Iterator[tuple[JobAd, Ad]]:
        """Each `JobAd`, with an ad that has the parser's extra attributes.

        Raises UserError for a file that has records, none of which is a job's.
        """
        found, others = False, 0
        for ad in self._records(blocks):
            self.is_empty = False
            if isinstance(ad, JobAd):
                found = True
                yield ad, {}
            elif is_job_ad(ad):
                found = True
                yield read(ad, JobAd), ad
            elif (others := others + 1) > MAX_LEADING_OTHERS and not found:
                break
        if others and not found:
            raise UserError(f"{self.name} has no job ads: give {FORMATS}")
        if others:
            self.add_gap(
                f"has {others} record(s) that are damaged or are no job ads, and are left out", others
            )
        if self._parser.unreadable:
            self.add_gap(f"has {self._parser.unreadable} damaged value(s)")
            self._parser.unreadable = 0

    def add_gap(self, words: str, records: int = 0) -> None:
        self.gaps.append(f"{self.name} {words}")
        self.damaged += records

    def _records(self, blocks: Iterator[str]) -> Iterator[Ad | JobAd]:
        """Each record as an ad, which is empty if it can't be parsed."""
        head = ""
        # A pipe may hand over too little at first to tell the format by.
        for block in blocks:
            head = (head + block).lstrip("\ufeff \t\n")
            if len(head) > 4096:
                break
        blocks = chain([head], blocks)
        if _STARTS_AS_JSON.match(head):
            return self._json_records(blocks)
        if head[0] == "<" and "<classads>" in head:
            return self._xml_records(blocks)
        if head[0] not in "<[" and _ATTRIBUTE.search(head) and "\0" not in head[:64]:
            return self._text_records(blocks)
        raise UserError(f"{self.name} is not {FORMATS}")

    def _within_limit(self, unfinished: str) -> str:
        if len(unfinished) > MAX_RECORD:
            raise UserError(f"{self.name} has a record of over {MAX_RECORD >> 20} MiB: it is not {FORMATS}")
        return unfinished

    def _last_is_truncated(self) -> None:
        self.add_gap("is truncated, and its last record is left out", 1)

    def _text_records(self, blocks: Iterator[str]) -> Iterator[Ad | JobAd]:
        rest, previous, has_banners, merged = "\n", "", False, 0
        for block in blocks:
            content, position = rest + block, 0
            for end in _banners(content) if has_banners else _BANNER_OR_EMPTY_LINE.finditer(content):
                record, position, banner = content[position : end.start()], end.end(), end[1]
                if banner is not None:
                    has_banners = True
                    if not _BANNER_OF_A_JOB_AD.match(banner):
                        self.is_empty = False
                        continue
                try:
                    ad = self._parser.job_from_text(record)
                except TwoAdsInOne:
                    merged += 1
                    continue
                if ad or _ATTRIBUTE.search(record):
                    previous = record
                    yield ad
            rest = self._within_limit(content[position:])
        if merged:
            self.add_gap(
                f"has {merged} truncated record(s) that run into the next; both are left out", 2 * merged
            )
        # The file may end with a banner that has no newline.
        before_banner, _, banner = rest.rstrip().rpartition("\n")[2].partition("***")
        if not rest.strip() or not (before_banner or _BANNER_OF_A_JOB_AD.match(banner)):
            return
        if not _lacks_only_its_end(rest, previous, has_banners, self._parser.wanted):
            self._last_is_truncated()
            return
        try:
            yield self._parser.from_text(_BANNER_OR_EMPTY_LINE.split(rest + "\n")[0])
        except TwoAdsInOne:
            raise UserError(f"{self.name} has no empty line or *** banner between its ads") from None

    def _json_records(self, blocks: Iterator[str]) -> Iterator[Ad]:
        returned = matched = 0
        for fields in self._json_objects(blocks):
            documents = [fields]
            hits = fields.get("hits")
            if isinstance(hits, dict) and isinstance(hits.get("hits"), list):  # a reply to `_search`
                documents, total = hits["hits"], hits.get("total")
                returned += len(documents)
                if isinstance(total, dict):
                    # The server stops counting at 10,000.
                    total = (number(total.get("value")) or 0) + (total.get("relation") == "gte")
                matched = max(matched, int(number(total) or 0))
                shards = fields.get("_shards")
                if fields.get("timed_out") or (isinstance(shards, dict) and shards.get("failed")):
                    self.add_gap("is the reply to a search that timed out or failed in part")
            for document in documents:
                yield ad_from_document(document, self._parser) if isinstance(document, dict) else {}
        if returned < matched:
            self.add_gap(f"has only {returned:,} of at least {matched:,} documents that its search matched")

    def _json_objects(self, blocks: Iterator[str]) -> Iterator[dict[str, Any]]:
        """The objects of an array, or those that follow each other. An invalid one comes as an empty one."""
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
                    fields, position = {}, following.start()
                yield fields if isinstance(fields, dict) else {}
            rest = self._within_limit(content[position:])
        if rest:
            self._last_is_truncated()

    def _xml_records(self, blocks: Iterator[str]) -> Iterator[Ad]:
        """Each ad is parsed alone, so that files may be joined and no entity is ever expanded."""
        rest = ""
        for block in blocks:
            content, begin, depth, position = rest + block, 0, 0, 0
            for tag in _XML_AD_TAG.finditer(content):
                if tag[0] == "<c>":
                    begin, depth = begin if depth else tag.start(), depth + 1
                elif depth and not (depth := depth - 1):
                    position = tag.end()
                    try:
                        fields = _xml_value(fromstring(_XML_CONTROL.sub("\ufffd", content[begin:position])))
                    except (ParseError, ValueError, RecursionError):
                        fields = {}
                    yield self._parser.from_json(fields)
            rest = self._within_limit(content[position:])
        if "</classads>" not in rest:
            self._last_is_truncated()


def _banners(content: str) -> Iterator[re.Match[str]]:
    """As `_BANNER.finditer`, but faster, since `str.find` passes over many characters at a time."""
    line_end = 1
    while line_end > 0 and (star := content.find("*", line_end)) > 0:
        if banner := _BANNER.match(content, star - 1):
            yield banner
        line_end = content.find("\n", star)


def _lacks_only_its_end(record: str, previous: str, has_banners: bool, wanted: list[str]) -> bool:
    """Whether a file's last record, which no banner or empty line ends, has all its lines."""
    last_line = record.rstrip().rpartition("\n")[2]
    if last_line.startswith("*"):
        return last_line.startswith("***")
    names, before = _ATTRIBUTE.findall(record), _ATTRIBUTE.findall(previous)
    if has_banners or not names:
        return False
    if not record.endswith("\n") and not last_line.endswith(('"', "]")):
        # A number may have lost digits.
        return names[-1:] == before[-1:] and names[-1].lower() not in wanted
    # A file of PER_JOB_HISTORY_DIR holds one ad and no end.
    return not before or names[-1] == before[-1] or len(names) >= len(before)


def _xml_value(element: Element) -> Any:
    """The element's value as `-json` gives it."""
    tag, content = element.tag, element.text or ""
    if tag == "c":
        return {member.get("n", ""): _xml_value(member[0]) for member in element if len(member)}
    if tag == "l":
        return [_xml_value(item) for item in element]
    if tag in ("i", "r"):
        return int(content) if tag == "i" else float(content)
    if tag == "b":
        return element.get("v") in ("t", "true")
    return content if tag == "s" else f"/Expr({content})/" if tag == "e" else None
