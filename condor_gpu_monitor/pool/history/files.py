"""Reads history files, compressed or not. Several processes share the work on large ones."""

from __future__ import annotations

import bz2
import codecs
import gzip
import io
import lzma
import os
import re
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

from condor_gpu_monitor.common.batching import batched
from condor_gpu_monitor.common.errors import UserError
from condor_gpu_monitor.common.inputs.encoding import decoded
from condor_gpu_monitor.pool.ads.classads import Ad
from condor_gpu_monitor.pool.ads.parallel import Failure, ask_each
from condor_gpu_monitor.pool.history.coverage import Coverage, Period, RecordedInterval
from condor_gpu_monitor.pool.history.formats import FileParser, JobAdParser
from condor_gpu_monitor.pool.history.job_ad import JobAd
from condor_gpu_monitor.pool.history.records import SkipReason
from condor_gpu_monitor.pool.history.run import schedd_of
from condor_gpu_monitor.pool.history.runs import Keyed

BLOCK_BYTES = 64 * 1024
CHUNK_BYTES = 32 * 1024 * 1024
MAX_PROCESSES = 4
BATCH_ADS = 32  # Each step is faster on several ads in a row, while its code is in the processor's caches.
BATCH_RECORDS = 128

_DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
}
_END_OF_AD = re.compile(rb"\n(?:\*\*\*.*|\r?)\n")

Progress = Callable[[int], object]  # is told of the bytes that were read
ToRecords = Callable[[Iterable[tuple[JobAd, Ad]], Coverage], Iterator[Keyed]]


class _Chunk(NamedTuple):
    """A whole file, or a range of bytes that holds whole ads. Its file stays open, in case of a rotation."""

    path: str
    descriptor: int | None = None  # None for a whole file
    start: int = 0
    end: int = 0


def file_ads(paths: Sequence[str], parser: JobAdParser, coverage: Coverage) -> Iterator[tuple[JobAd, Ad]]:
    """Each job ad of the files, as a `JobAd` and as it is. `coverage` gains what they cover and lack."""
    for _, ads, own in each_file(paths, parser):
        yield from ads
        coverage.merge(own)


def each_file(
    paths: Sequence[str], parser: JobAdParser
) -> Iterator[tuple[str, Iterator[tuple[JobAd, Ad]], Coverage]]:
    """Each file's path, its job ads, and its own coverage, which is final once those have been read."""
    with _progress_bar(paths) as progress:
        for path in paths:
            coverage = Coverage(Period())
            yield path, _chunk_ads(_Chunk(path), parser, coverage, progress), coverage


def file_records(
    paths: Sequence[str], parser: JobAdParser, coverage: Coverage, to_records: ToRecords
) -> Iterator[Keyed]:
    """The records that `to_records` makes of the files' ads, in no fixed order."""
    processes = min(len(os.sched_getaffinity(0)), MAX_PROCESSES)
    if processes == 1 or (_total_size(paths) or 0) < CHUNK_BYTES:
        yield from to_records(file_ads(paths, parser, coverage), coverage)
        return
    covered: dict[int, Coverage] = {}
    with ExitStack() as open_files, _progress_bar(paths) as progress:
        chunks = [chunk for path in paths for chunk in _chunks(path, open_files)]
        work = partial(_read_chunks, _shared_queue(chunks, open_files), parser, coverage, to_records)
        workers = {str(number): work for number in range(min(processes, len(chunks)))}
        for _, answer in ask_each(workers, float("inf"), processes):
            if isinstance(answer, Failure):
                raise UserError(answer.cause)
            if isinstance(answer, dict):
                covered.update(answer)
            else:
                size, batch = answer
                progress(size)
                yield from batch
    for index in range(len(chunks)):
        coverage.merge(covered[index])


def _shared_queue(chunks: list[_Chunk], open_files: ExitStack) -> Iterator[tuple[int, _Chunk]]:
    """The chunks with their indexes. Of the forked processes that iterate, only one gets each."""
    reader, writer = os.pipe()  # holds the index of the next chunk
    open_files.callback(os.close, reader)
    open_files.callback(os.close, writer)

    def put(index: int) -> None:
        os.write(writer, index.to_bytes(8, "big"))

    def remaining() -> Iterator[tuple[int, _Chunk]]:
        while (index := int.from_bytes(os.read(reader, 8), "big")) < len(chunks):
            put(index + 1)
            yield index, chunks[index]
        put(index)

    put(0)
    return remaining()


def _chunks(path: str, open_files: ExitStack) -> list[_Chunk]:
    """Splits a large file of plain text between ads. Any other file is one chunk."""
    size = os.path.getsize(path)
    if size < 2 * CHUNK_BYTES or not os.access(path, os.R_OK):
        return [_Chunk(path)]
    descriptor = open_files.enter_context(open(path, "rb")).fileno()  # noqa: SIM115
    if not re.match(rb"\s*\w+ = ", os.pread(descriptor, 1024, 0)):
        return [_Chunk(path)]
    cuts = [0]
    for offset in range(CHUNK_BYTES, size - CHUNK_BYTES + 1, CHUNK_BYTES):
        end = _END_OF_AD.search(os.pread(descriptor, min(CHUNK_BYTES // 2, 1 << 20), offset))
        cuts += [offset + end.end()] if end else []
    return [_Chunk(path, descriptor, start, end) for start, end in zip(cuts, [*cuts[1:], size])]


def _read_chunks(
    chunks: Iterable[tuple[int, _Chunk]], parser: JobAdParser, whole: Coverage, to_records: ToRecords
) -> Iterator[Any]:
    """A worker's output for each chunk: pairs of bytes read and a batch of records, then its coverage."""
    for index, chunk in chunks:
        sizes: list[int] = []
        coverage = Coverage(whole.period)
        records = to_records(_chunk_ads(chunk, parser, coverage, sizes.append), coverage)
        while (batch := list(islice(records, BATCH_RECORDS))) or sizes:
            yield sum(sizes), batch
            sizes.clear()
        yield {index: coverage}


def _chunk_ads(
    chunk: _Chunk, parser: JobAdParser, coverage: Coverage, progress: Progress
) -> Iterator[tuple[JobAd, Ad]]:
    name = "standard input" if chunk.path == "-" else chunk.path
    if os.path.isdir(chunk.path):
        raise UserError(f"{name} is a folder: name its files, as in {name.rstrip('/')}/history*")
    file = FileParser(name, parser)
    intervals: dict[tuple[str, int], RecordedInterval] = {}
    for ads in batched(file.job_ads(_text_blocks(chunk, progress, file)), BATCH_ADS):
        for job, _ in ads:
            source, time = job.source_and_time()
            if time and job.starter_status is None:
                key = schedd_of(job.global_job_id or ""), source
                if key not in intervals:
                    intervals[key] = coverage.add_interval(*key, name, time)
                intervals[key].add(time, job.cluster, job.proc)
        yield from ads
    coverage.gaps += file.gaps
    coverage.skipped[SkipReason.DAMAGED] += file.damaged
    if chunk.start == 0:
        coverage.sources.append(name)
        if file.is_empty and not file.gaps:
            coverage.notes.append(f"{name} is empty")


class _ChunkReader(io.RawIOBase):
    """A chunk's bytes as they are on disk."""

    def __init__(self, chunk: _Chunk, progress: Progress) -> None:
        self._chunk, self._position, self._progress = chunk, chunk.start, progress

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        _, descriptor, _, end = self._chunk
        assert descriptor is not None
        if end:
            count = os.preadv(descriptor, [memoryview(buffer)[: end - self._position]], self._position)
        else:
            count = os.readv(descriptor, [buffer])
        self._position += count
        self._progress(count)
        return count


def _text_blocks(chunk: _Chunk, progress: Progress, file: FileParser) -> Iterator[str]:
    """The chunk's text, decompressed and with plain newlines."""
    try:
        with ExitStack() as opened:
            if chunk.descriptor is None:
                whole = io.FileIO(0, closefd=False) if chunk.path == "-" else io.FileIO(chunk.path)
                chunk = chunk._replace(descriptor=opened.enter_context(whole).fileno())
            stream: Any = io.BufferedReader(_ChunkReader(chunk, progress), BLOCK_BYTES)
            for magic, decompress in _DECOMPRESSORS.items():
                if stream.peek(8).startswith(magic):
                    stream = decompress(stream)
                    break
            # Every format starts in ASCII, and more bytes might end within a character.
            head = decoded(stream.peek(8)[:8])
            characters = codecs.getincrementaldecoder(head.encoding if head else "utf-8")("replace")
            decoder = io.IncrementalNewlineDecoder(characters, translate=True)
            # read1 hands over what a truncated archive still holds, where read would drop its last block.
            while data := stream.read1(BLOCK_BYTES):
                yield decoder.decode(data)
            yield decoder.decode(b"", final=True)
    except (EOFError, zlib.error, lzma.LZMAError, gzip.BadGzipFile) as error:
        file.add_gap(f"is damaged or truncated, and its rest is left out: {error}")
    except OSError as error:
        raise UserError(f"cannot read {file.name}: {error.strerror or error}") from None


def _total_size(paths: Sequence[str]) -> int | None:
    """The files' bytes, or None if one is no regular file."""
    return sum(map(os.path.getsize, paths)) if all(map(os.path.isfile, paths)) else None


@contextmanager
def _progress_bar(paths: Sequence[str]) -> Iterator[Progress]:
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
