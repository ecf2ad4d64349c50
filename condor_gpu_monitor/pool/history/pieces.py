"""The records of history files, read by several processes when there is much to read."""

from __future__ import annotations

import gc
import os
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

from msgspec import msgpack

from condor_gpu_monitor.common.attributes.reading import read
from condor_gpu_monitor.common.errors import UserError
from condor_gpu_monitor.pool.ads.classads import Ad, AdParser
from condor_gpu_monitor.pool.ads.parallel import Failure, ask_each
from condor_gpu_monitor.pool.history.aside import SetAside
from condor_gpu_monitor.pool.history.coverage import Coverage, Period, Stretch
from condor_gpu_monitor.pool.history.files import HistoryFile, Piece
from condor_gpu_monitor.pool.history.job_ad import JobAd
from condor_gpu_monitor.pool.history.records import Record
from condor_gpu_monitor.pool.history.skim import rotated_before

PIECE = 32 * 1024 * 1024
MOST_PROCESSES = 4
BATCH = 500
_END_OF_AD = re.compile(rb"\n(?:\*\*\*.*|\r?)\n")
_unpack = msgpack.Decoder(list[Record]).decode

ReadRecords = Callable[[Iterable[tuple[JobAd, Ad]], "Counter[SetAside]"], Iterator[Record]]


class _Outcome(NamedTuple):
    stretches: dict[tuple[str, int], Stretch]
    damage: list[str]
    aside: Counter[SetAside]


def file_ads(paths: Sequence[str], parser: AdParser, coverage: Coverage) -> Iterator[tuple[JobAd, Ad]]:
    """Each ad, checked and as it is."""
    with _progress(paths) as advance:
        for path in paths:
            outcome = _Outcome({}, [], Counter())
            yield from _ads(HistoryFile(path, parser, coverage.period, advance), outcome)
            _note(outcome, coverage)
    coverage.sources += map(HistoryFile.name_of, paths)


def file_records(
    paths: Sequence[str], parser: AdParser, coverage: Coverage, records_of: ReadRecords
) -> Iterator[Record]:
    cores, period = len(os.sched_getaffinity(0)), coverage.period
    processes = min(cores, MOST_PROCESSES)
    if cores == 1 or (_total_size(paths) or 0) < PIECE:
        yield from records_of(file_ads(paths, parser, coverage), coverage.set_aside)
        return
    outcomes: defaultdict[str, list[_Outcome]] = defaultdict(list)
    with ExitStack() as opened, _progress(paths) as advance:
        jobs = [
            (path, piece)
            for path in paths
            for piece in ([None] if rotated_before(path, period) else _pieces(path, opened))
        ]
        # A process for each piece would cost a fork each, and then a page fault for each page of ours.
        questions = {
            str(first): partial(_read_pieces, jobs[first::processes], parser, period, records_of)
            for first in range(min(processes, len(jobs)))
        }
        opened.callback(gc.unfreeze)
        gc.freeze()
        for name, answer in ask_each(questions, float("inf"), processes):
            if isinstance(answer, Failure):
                raise UserError(answer.cause)
            if isinstance(answer, _Outcome):
                outcomes[name].append(answer)
            else:
                advance(answer[0])
                yield from _unpack(answer[1]) if isinstance(answer[1], bytes) else answer[1]
    for index in range(len(jobs)):
        _note(outcomes[str(index % processes)][index // processes], coverage)
    coverage.sources += map(HistoryFile.name_of, paths)


def _ads(file: HistoryFile, outcome: _Outcome) -> Iterator[tuple[JobAd, Ad]]:
    stretches = outcome.stretches
    for ad in file:
        job = read(ad, JobAd)
        source, time = job.source_and_time()
        if time:
            key = (job.global_job_id or "").partition("#")[0], source
            if key not in stretches:
                stretches[key] = Stretch(file.name, time)
            stretches[key].add(time, job.cluster, job.proc)
        yield job, ad
    if file.skim:
        for stretch in stretches.values():
            file.skim.correct(stretch)
    outcome.damage.extend(file.damage.sentences)
    outcome.aside[SetAside.DAMAGED] += file.damage.ads


def _note(outcome: _Outcome, coverage: Coverage) -> None:
    for key, stretch in outcome.stretches.items():
        coverage.add_stretch(*key, stretch)
    coverage.gaps += outcome.damage
    coverage.set_aside += outcome.aside


def _pieces(path: str, opened: ExitStack) -> list[Piece | None]:
    """A large file of plain text, cut between ads. It stays open, so that a rotation can't swap it."""
    size = os.path.getsize(path)
    if size < 2 * PIECE or not os.access(path, os.R_OK):
        return [None]
    descriptor = opened.enter_context(open(path, "rb")).fileno()  # noqa: SIM115
    if not re.match(rb"\s*\w+ = ", os.pread(descriptor, 1024, 0)):
        return [None]
    cuts = [0]
    for offset in range(PIECE, size - PIECE + 1, PIECE):
        end = _END_OF_AD.search(os.pread(descriptor, min(PIECE // 2, 1 << 20), offset))
        cuts += [offset + end.end()] if end else []
    return [Piece(descriptor, start, end) for start, end in zip(cuts, [*cuts[1:], size])]


def _read_pieces(
    jobs: list[tuple[str, Piece | None]], parser: AdParser, period: Period, records_of: ReadRecords
) -> Iterator[Any]:
    """For each piece, yields the bytes read and the records in them, batch by batch, and then its outcome."""
    gc.disable()  # Ads hold no cycles, so once for each piece is enough.
    for path, piece in jobs:
        counts: list[int] = []
        outcome = _Outcome({}, [], Counter())
        records = records_of(
            _ads(HistoryFile(path, parser, period, counts.append, piece), outcome), outcome.aside
        )
        while (batch := list(islice(records, BATCH))) or counts:
            yield sum(counts), _packed(batch)
            counts.clear()
        yield outcome
        gc.collect()


def _packed(batch: list[Record]) -> bytes | list[Record]:
    """MessagePack is several times as fast as the pipe's own pickling, but can't hold every value."""
    try:
        return msgpack.encode(batch)
    except (UnicodeError, OverflowError, RecursionError):
        return batch


def _total_size(paths: Sequence[str]) -> int | None:
    return sum(map(os.path.getsize, paths)) if all(map(os.path.isfile, paths)) else None


@contextmanager
def _progress(paths: Sequence[str]) -> Iterator[Callable[[int], object]]:
    if not sys.stderr.isatty():
        yield lambda count: None
        return
    from tqdm import tqdm

    tqdm.monitor_interval = 0  # no thread, in a process that forks
    # tqdm draws nothing on a terminal that doesn't know its size.
    columns, rows = (count or usual for count, usual in zip(os.get_terminal_size(2), (80, 24)))
    total = _total_size(paths)
    with tqdm(
        total=total, desc="Reading", unit="B", unit_scale=True, leave=False, ncols=columns - 1, nrows=rows
    ) as bar:
        yield bar.update
