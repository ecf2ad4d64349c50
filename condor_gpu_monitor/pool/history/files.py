"""Ads from history files, as HTCondor writes them and as `condor_history` prints them, compressed or not."""

from __future__ import annotations

import bz2
import codecs
import gzip
import io
import lzma
import os
import re
import zlib
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any, NamedTuple

from condor_gpu_monitor.common.errors import UserError
from condor_gpu_monitor.common.inputs.encoding import decoded
from condor_gpu_monitor.pool.ads.classads import Ad, AdParser
from condor_gpu_monitor.pool.history.coverage import Period
from condor_gpu_monitor.pool.history.forms import FORMS, Damage
from condor_gpu_monitor.pool.history.json_form import json_ads
from condor_gpu_monitor.pool.history.skim import Skim
from condor_gpu_monitor.pool.history.text_form import ATTRIBUTE, text_ads
from condor_gpu_monitor.pool.history.xml_form import xml_ads

BLOCK = 1024 * 1024
# Once glibc has freed this much in one piece, it reuses the blocks' memory and maps no fresh pages for each.
bytes(16 * BLOCK)

_DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
}
_JSON = re.compile(r"[\[\s]*(\{\s*[\"}]|\]|$)|\{")


class Piece(NamedTuple):
    """Whole ads of an open file."""

    descriptor: int
    start: int
    end: int


class _PieceReader(io.RawIOBase):
    def __init__(self, piece: Piece) -> None:
        self._descriptor, self._position, self._end = piece

    def readinto(self, buffer: Any) -> int:
        count = os.preadv(
            self._descriptor, [memoryview(buffer)[: self._end - self._position]], self._position
        )
        self._position += count
        return count


class _Counted(io.RawIOBase):
    """Reports the bytes taken from a file, however they are compressed."""

    def __init__(self, file: io.RawIOBase, advance: Callable[[int], object]) -> None:
        self._file, self._advance = file, advance

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        count = self._file.readinto(buffer) or 0
        self._advance(count)
        return count


class HistoryFile:
    """Iterate over it for its ads, but for some with no run in `period`. Then see its `damage`."""

    def __init__(
        self,
        path: str,
        parser: AdParser,
        period: Period,
        advance: Callable[[int], object],
        piece: Piece | None = None,
    ) -> None:
        self.name, self._piece = self.name_of(path), piece
        self.damage = Damage(self.name)
        self.skim = None if period == Period() else Skim(path, period)
        self._path, self._parser, self._advance = path, parser, advance

    @staticmethod
    def name_of(path: str) -> str:
        return "standard input" if path == "-" else path

    def _open(self) -> io.RawIOBase:
        if self._piece:
            return _PieceReader(self._piece)
        return io.FileIO(0, closefd=False) if self._path == "-" else io.FileIO(self._path)

    def __iter__(self) -> Iterator[Ad]:
        if os.path.isdir(self._path):
            raise UserError(
                f"{self.name} is a folder: name its files, as in {self.name.rstrip('/')}/history*"
            )
        try:
            with self._open() as file:
                blocks = self._blocks(file)
                first = ""
                # A pipe may hand over too little at first to tell the form by.
                for block in blocks:
                    first = (first + block).lstrip("\ufeff \t\n")
                    if len(first) > 4096:
                        break
                blocks = chain([first], blocks)
                if _JSON.match(first):
                    yield from json_ads(blocks, self._parser, self.damage)
                elif first[0] == "<" and "<classads>" in first:
                    yield from xml_ads(blocks, self._parser, self.damage)
                elif first[0] not in "<[" and ATTRIBUTE.search(first) and "\0" not in first[:64]:
                    yield from text_ads(blocks, self._parser, self.damage, self.skim)
                else:
                    raise UserError(f"{self.name} is not {FORMS}")
        except OSError as error:
            raise UserError(f"cannot read {self.name}: {error.strerror or error}") from None
        if self._parser.unreadable:
            self.damage.add(f" has {self._parser.unreadable} damaged value(s)", 0)
            self._parser.unreadable = 0

    def _blocks(self, file: io.RawIOBase) -> Iterator[str]:
        stream: Any = io.BufferedReader(_Counted(file, self._advance), BLOCK)
        for magic, decompress in _DECOMPRESSORS.items():
            if stream.peek(8).startswith(magic):
                stream = decompress(stream)
                break
        try:
            # Every form starts in ASCII, and more bytes might end within a character.
            head = decoded(stream.peek(8)[:8])
            characters = codecs.getincrementaldecoder(head.encoding if head else "utf-8")("replace")
            decoder = io.IncrementalNewlineDecoder(characters, translate=True)
            # read1 hands over what a cut archive still holds, where read would drop its last block.
            while data := stream.read1(BLOCK):
                yield decoder.decode(data)
            yield decoder.decode(b"", final=True)
        except (EOFError, zlib.error, lzma.LZMAError, gzip.BadGzipFile) as error:
            self.damage.add(f" is damaged or truncated, and its rest is left out: {error}", 0)
