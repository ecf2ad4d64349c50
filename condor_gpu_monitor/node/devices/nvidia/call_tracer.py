"""Writes each call into NVML to a file, as it happens. `admin.selftest.recording` reads that file.

A call gets one line as it begins and one as it returns, so that one which hangs or crashes still shows.
Lines without a name say that the process was still alive, which tells a hung call from one that was cut off.
"""

from __future__ import annotations

import ctypes
import itertools
import json
import os
import sys
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import pynvml

from condor_gpu_monitor.common.host import clock

_REFERENCE = type(ctypes.byref(ctypes.c_int()))
_SIGN_OF_LIFE_SECONDS = 0.5


def trace_calls(path: str) -> None:
    """From now on, append each NVML call of this process to the file at `path`."""
    find = pynvml._nvmlGetFunctionPointer
    file, numbers = os.open(path, os.O_WRONLY | os.O_APPEND), itertools.count()

    def write(line: dict[str, Any]) -> None:
        try:
            os.write(file, json.dumps(line).encode() + b"\n")
        except OSError as error:
            # A full disk is no fault of the GPU's.
            print(f"a call was not recorded: {error.strerror}", file=sys.stderr)

    def call(name: str, function: Callable[..., int], *arguments: Any) -> int:
        line: dict[str, Any] = {"client": os.getpid(), "number": next(numbers), "name": name}
        write({**line, "time": clock.now(), "arguments": list(map(given, arguments))})
        began = clock.now()
        code = function(*arguments)
        line.update(time=began, seconds=round(clock.now() - began, 6), code=code)
        write({**line, "arguments": list(map(_answered, arguments))})
        return code

    def find_traced(name: str) -> Any:
        if name == "nvmlErrorString":
            return find(name)
        try:
            return partial(call, name, find(name))
        except pynvml.NVMLError as error:
            code = error.value
            return partial(call, name, lambda *_: code)

    def show_life() -> None:
        while True:
            time.sleep(_SIGN_OF_LIFE_SECONDS)
            write({"client": os.getpid(), "time": clock.now()})

    threading.Thread(target=show_life, daemon=True).start()
    pynvml._nvmlGetFunctionPointer = find_traced


def buffer_of(argument: Any) -> Any:
    """The ctypes object that the driver may fill through this argument, or None."""
    if isinstance(argument, _REFERENCE):
        return argument._obj  # type: ignore[attr-defined]
    return argument if isinstance(argument, ctypes.Array) else None


def given(argument: Any) -> Any:
    """Describe an argument for the file: a number or a handle as it is, and a buffer as an empty object."""
    if buffer_of(argument) is not None:
        return {}
    if argument is None or isinstance(argument, int):
        return argument
    return _decode(type(argument), bytes(argument))


def _answered(argument: Any) -> Any:
    buffer = buffer_of(argument)
    return given(argument) if buffer is None else {"out": _decode(type(buffer), bytes(buffer))}


def _decode(kind: Any, raw: bytes) -> Any:
    """Convert a C value for the file.

    Pointers stay numbers and text ends at its NUL, so nothing else of the process's memory gets out.
    """
    if issubclass(kind, ctypes.Array):
        if kind._type_ is ctypes.c_char:
            return raw.partition(b"\0")[0].decode("latin-1")
        size = ctypes.sizeof(kind._type_)
        starts = range(0, len(raw.rstrip(b"\0")), size)
        return [_decode(kind._type_, raw[start : start + size]) for start in starts]
    if issubclass(kind, ctypes.Structure):
        parts = ((name, part, getattr(kind, name).offset) for name, part, *_ in kind._fields_)
        return {name: _decode(part, raw[at : at + ctypes.sizeof(part)]) for name, part, at in parts}
    if kind in (ctypes.c_double, ctypes.c_float):
        return kind.from_buffer_copy(raw).value
    return int.from_bytes(raw, sys.byteorder)
