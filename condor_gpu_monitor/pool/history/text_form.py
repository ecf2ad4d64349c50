"""Ads from history files as HTCondor writes them, and from `condor_history -long`."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import suppress

from condor_gpu_monitor.common.errors import UserError
from condor_gpu_monitor.pool.ads.classads import Ad, AdParser, TwoAdsInOne
from condor_gpu_monitor.pool.history.forms import FORMS, Damage
from condor_gpu_monitor.pool.history.lines import LineFinder
from condor_gpu_monitor.pool.history.skim import Skim

ATTRIBUTE = re.compile(r"^[ \t]*(\w+)[ \t]*=", re.ASCII | re.MULTILINE)
# A banner or an empty line ends an ad.
_END_OF_AD = re.compile(r"\n(?:\*\*\*(.*)|[ \t]*)(?=\n)")
_JOB_AD_BANNER = re.compile(r"\s*(?:EPOCH\b|\w+\s*=|$)", re.IGNORECASE)


def text_ads(blocks: Iterator[str], parser: AdParser, damage: Damage, skim: Skim | None) -> Iterator[Ad]:
    finder = LineFinder(parser.wanted)
    rest, bannered, merged, found = "\n", False, 0, False
    last_record = "", 0, 0
    skipped: tuple[str, int, int] | None = None
    for block in blocks:
        content, position, lines = rest + block, 0, None
        ends = list(_ends_of_ads(content, bannered))
        for index, (end, after, banner) in enumerate(ends):
            begin, position = position, after
            if banner is not None:
                bannered = True
                # An epoch file also has ads of file transfers and of shadows' starts.
                if banner[:9] != " Offset =" and not _JOB_AD_BANNER.match(banner):
                    found = True
                    continue
                if skim and skim.skips(content, begin, end + 1, banner):
                    if skim.left_at:
                        return
                    skipped = content, begin, end + 1
                    continue
            # One ad among skipped ones is not worth finding the lines of the whole block.
            if not (lines or skipped):
                lines = finder.find(content, [0, *(it[1] + 1 for it in ends)])
            ad, skipped = parser.from_lines(*lines[index]) if lines else None, None
            if not ad and "=" not in content[begin:end]:
                continue
            last_record = content, begin, end + 1
            try:
                ad = ad or parser.from_text(content[begin : end + 1])
            except TwoAdsInOne:
                merged += 1
                continue
            if ad:
                found = True
                yield ad
        rest = content[position:]
        damage.check_size(len(rest))
    if skipped:
        with suppress(TwoAdsInOne):
            yield parser.from_text(skipped[0][skipped[1] : skipped[2]])
    if merged:
        damage.add(f": {merged} truncated record(s) run into the next; both are left out", 2 * merged)
    ad = _last_ad(rest, last_record[0][last_record[1] : last_record[2]], bannered, parser, damage)
    if ad:
        yield ad
    elif not found and not damage.sentences:
        raise UserError(f"{damage.name} has no job ads: give {FORMS}")


def _last_ad(rest: str, last_record: str, bannered: bool, parser: AdParser, damage: Damage) -> Ad:
    # The file may end with a banner that has no newline.
    last_line = rest.rstrip().rpartition("\n")[2].partition("***")
    if not rest.strip() or not (last_line[0] or _JOB_AD_BANNER.match(last_line[2])):
        return {}
    if not _is_whole(rest, last_record, bannered, parser.wanted):
        damage.add(": its last record is truncated, and is left out")
        return {}
    try:
        return parser.from_text(_END_OF_AD.split(rest + "\n")[0] + "\n")
    except TwoAdsInOne:
        raise UserError(f"{damage.name} has no empty line or *** banner between its ads") from None


def _ends_of_ads(content: str, bannered: bool) -> Iterator[tuple[int, int, str | None]]:
    """For each ad: its last newline, the newline before the next ad, and its banner."""
    if not bannered:
        for match in _END_OF_AD.finditer(content):
            yield match.start(), match.end(), match[1]
        return
    # Looking for a rare character is ten times as fast as looking at each line.
    star = content.find("*")
    while star >= 0:
        after = content.find("\n", star)
        if after < 0:
            return
        if content.startswith("\n***", star - 1):
            yield star - 1, after, content[star + 3 : after]
        star = content.find("*", after)


def _is_whole(rest: str, last_record: str, bannered: bool, wanted: list[str]) -> bool:
    """Whether the text after the last ad's end is an ad that lacks only its own end."""
    last_line = rest.rstrip().rpartition("\n")[2]
    if last_line.startswith("*"):
        return last_line.startswith("***")
    names, before = ATTRIBUTE.findall(rest), ATTRIBUTE.findall(last_record)
    if bannered or not names:
        return False
    if not rest.endswith("\n") and not last_line.endswith(('"', "]")):
        # A number may have lost digits.
        return names[-1:] == before[-1:] and names[-1].lower() not in wanted
    # A file of PER_JOB_HISTORY_DIR holds one ad and no end.
    return not before or names[-1] == before[-1] or len(names) >= len(before)
