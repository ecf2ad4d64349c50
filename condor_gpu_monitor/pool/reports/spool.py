"""Millions of rows of numbers, kept on disk and given back with those of the same device."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator
from typing import IO

from condor_gpu_monitor.common.errors import UserError

_BUCKETS = 256
_CHUNK = 16 * 1024  # bytes


class Spool:
    """Rows are dealt into buckets by device, so that only one bucket is ever in memory."""

    def __init__(self) -> None:
        self._buffers = [bytearray() for _ in range(_BUCKETS)]
        self._chunks: list[list[tuple[int, int]]] = [[] for _ in range(_BUCKETS)]
        self._file: IO[bytes] | None = None

    def add(self, device: int, row: bytes) -> None:
        buffer = self._buffers[device % _BUCKETS]
        buffer += row
        if len(buffer) >= _CHUNK:
            self._write(device % _BUCKETS)

    def _write(self, bucket: int) -> None:
        buffer = self._buffers[bucket]
        try:
            self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115
            self._chunks[bucket].append((len(buffer), self._file.tell()))
            self._file.write(buffer)
            self._file.flush()
        except OSError as error:
            raise UserError(
                f"cannot write a temporary file (set TMPDIR to a folder with room): {error.strerror}"
            ) from None
        buffer.clear()

    def buckets(self) -> Iterator[bytes]:
        """All the rows of some devices at a time. This uses the spool up."""
        descriptor = self._file.fileno() if self._file else -1
        for chunks, buffer in zip(self._chunks, self._buffers):
            if chunks or buffer:
                yield b"".join([*(os.pread(descriptor, *chunk) for chunk in chunks), buffer])
        if self._file:
            self._file.close()
