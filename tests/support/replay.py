"""Plays a recording of `selftest --record` or `diagnose --record` to our NVML source, beneath pynvml.

The boards are read when they were read in the recording. Each call gets the next answer that the same call
got in that burst of calls, and takes as long as it did, on a clock that only the replay moves. A call that
was not made then gets its last answer before. So a recording outlasts changes to the order of our calls.
"""

import bisect
import ctypes
import json
import struct
import sys
import time
from functools import partial
from pathlib import Path

import pynvml
import pytest

from condor_gpu_monitor.admin.selftest.recording import FORMAT, Call
from condor_gpu_monitor.common.host import clock
from condor_gpu_monitor.common.model import HUNG, Reading, RunIdentity
from condor_gpu_monitor.common.settings import Settings
from condor_gpu_monitor.node.accounting.account import RunAccount
from condor_gpu_monitor.node.accounting.holding import Holding
from condor_gpu_monitor.node.accounting.ledger import Ledger
from condor_gpu_monitor.node.accounting.usage import usage_of
from condor_gpu_monitor.node.devices.nvidia.call_tracer import buffer_of, given
from condor_gpu_monitor.node.devices.nvidia.source import NvmlSource
from condor_gpu_monitor.node.devices.protocol import DeviceError
from tests.node.devices.readings import assert_sound
from tests.support import known

NOT_SUPPORTED, NOT_FOUND = 3, 6
SAMPLES, BY_INDEX = "nvmlDeviceGetSamples", "nvmlDeviceGetHandleByIndex_v2"
# By call, the argument that is our own cursor or buffer, and so may differ from the recording's.
OUR_OWN = {SAMPLES: 2, "nvmlDeviceGetProcessUtilization": 3, "nvmlGpmSampleGet": 1, "nvmlGpmMigSampleGet": 2}
POWER_CALLS = "nvmlDeviceGetTotalEnergyConsumption", "nvmlDeviceGetPowerUsage"
BURST_GAP, INSTANT = 0.1, 2e-6


class Hung(BaseException):
    pass


class CutOff(BaseException):
    """The recording ends in this call."""


def key_of(name, arguments):
    return name, *(
        "buffer" if isinstance(a, dict) or n == OUR_OWN.get(name) else a for n, a in enumerate(arguments)
    )


def encode(kind, value):
    """The bytes of a ctypes type, from what the recording made of them."""
    if issubclass(kind, ctypes.Array):
        is_text = kind._type_ is ctypes.c_char
        raw = value.encode("latin-1") if is_text else b"".join(encode(kind._type_, item) for item in value)
        return raw.ljust(ctypes.sizeof(kind), b"\0")[: ctypes.sizeof(kind)]
    if issubclass(kind, ctypes.Structure):
        raw = bytearray(ctypes.sizeof(kind))
        for name, part, *_ in kind._fields_:
            if name in value:
                start = getattr(kind, name).offset
                raw[start : start + ctypes.sizeof(part)] = encode(part, value[name])
        return bytes(raw)
    if kind in (ctypes.c_double, ctypes.c_float):
        return struct.pack(kind._type_, value)
    return value.to_bytes(ctypes.sizeof(kind), sys.byteorder)


class RecordedDriver:
    """Stands in for the library."""

    def __init__(self, calls):
        self._calls, self._by_key = calls, {}
        self._times = [call.time for call in calls]
        self._ring_served = {}
        for call in calls:
            self._by_key.setdefault(key_of(call.name, call.arguments), []).append(call)
        self.go_to(calls[0])

    def go_to(self, call):
        """The clock may go back: while one board was slow to answer, another thread read the others."""
        self.time = call.time - INSTANT
        self._burst_end = call.time
        for later in self._calls[bisect.bisect_left(self._times, call.time) :]:
            if later.time > self._burst_end + BURST_GAP:
                break
            self._burst_end = max(self._burst_end, later.time + later.seconds * (later.code is not None))

    def burst_has(self, name, handle):
        keys = (key for key in self._by_key if key[0].startswith(name) and key[1] == handle)
        return any(self._next(self._by_key[key]) for key in keys)

    def __getattr__(self, name):
        if not name.startswith("nvml") or name == "nvmlErrorString":
            raise AttributeError(name)
        return partial(self._answer, name)

    def _next(self, calls):
        return next((call for call in calls if self.time < call.time <= self._burst_end), None)

    def _answer(self, name, *arguments):
        calls = self._by_key.get(key_of(name, map(given, arguments)))
        if not calls:
            return NOT_SUPPORTED
        if call := self._next(calls):
            self.time = call.time + call.seconds * (call.code is not None)
        else:
            call = next((call for call in reversed(calls) if call.time <= self.time), calls[0])
        if call.code is None:
            raise CutOff if call.was_cut_off else Hung
        if name == SAMPLES:
            call = self._with_samples_passed_over(call)
        for argument, recorded in zip(arguments, call.arguments):
            if (buffer := buffer_of(argument)) is not None:
                raw = encode(type(buffer), recorded["out"])
                ctypes.memmove(ctypes.addressof(buffer), raw, len(raw))
        return call.code

    def _with_samples_passed_over(self, call):
        """Between two readings, the monitor also takes samples from the ring to see if there is news."""
        key = key_of(SAMPLES, [*call.arguments[:5], {}])
        is_sizing, served = call.arguments[5] is None, self._ring_served.get(key, 0)
        until = self._burst_end if is_sizing else self.time
        fetches = [c for c in self._by_key.get(key, ()) if served < c.time <= until and c.code == 0]
        rows = list({row["timeStamp"]: row for c in fetches for row in c.out(5)[: c.out(4)]}.values())
        if not is_sizing:
            self._ring_served[key] = until
        if not rows:
            return call._replace(code=NOT_FOUND) if call.code == 0 and not is_sizing else call
        answer = [fetches[-1].arguments[3], {"out": len(rows)}, None if is_sizing else {"out": rows}]
        return call._replace(code=0, arguments=call.arguments[:3] + answer)


class Replay:
    """`readings` and `devices` are by device id. `fault` is the error of a driver that doesn't start."""

    def __init__(self, path):
        self.header, *lines = map(json.loads, Path(path).read_text(encoding="utf-8-sig").splitlines())
        assert self.header["format"] == FORMAT
        # Other clients are later workers, and selftest's own questions.
        self.calls = [Call(**line) for line in lines if line["client"] == 0]
        assert self.calls, "no call was recorded: the machine had no NVIDIA library"
        self.readings, self.devices, self.fault, self.longest_read = {}, {}, None, 0
        driver, clocks = RecordedDriver(self.calls), self.header["clocks"]
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(pynvml, "nvmlLib", driver)
            patch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
            patch.setattr(clock, "now", lambda: driver.time)
            patch.setattr(time, "time", lambda: driver.time + clocks["unix"])
            patch.setattr(time, "monotonic", lambda: driver.time + clocks["monotonic"])
            try:
                self._read(driver, dict(enumerate(NvmlSource(Settings()).boards())))
            except DeviceError as error:
                self.fault = error
            except Hung:
                self.fault = DeviceError("the driver is hung", HUNG)
            except CutOff:
                pass

    def _read(self, driver, boards):
        indexes = {
            call.out(1): call.arguments[0] for call in self.calls if call.name == BY_INDEX and call.code == 0
        }
        read_until = {}
        for call in self.calls:
            # Between two readings, the monitor looks at the memory alone.
            is_glance = call.name.startswith("nvmlDeviceGetMemoryInfo")
            handle = call.arguments[0] if call.name in POWER_CALLS or is_glance else None
            index = call.arguments[0] if call.name == BY_INDEX else indexes.get(handle)
            if index not in boards or call.time < read_until.get(index, 0):
                continue
            board = boards[index]
            driver.go_to(call)
            try:
                # Only a thorough reading asks for the temperature.
                is_thorough = driver.burst_has("nvmlDeviceGetTemperature", handle)
                found = board.read_memory() if is_glance else board.read(is_thorough)
            except DeviceError as error:
                found = self._failure(board, driver, error)
            except Hung:
                found = self._failure(boards.pop(index), driver, DeviceError("the GPU is hung", HUNG))
            read_until[index] = driver.time
            self.longest_read = max(self.longest_read, driver.time - call.time)
            self.devices.update({device.id: device for device in board.devices})
            for reading in found:
                self.readings.setdefault(reading.device_id, []).append(reading)

    @staticmethod
    def _failure(board, driver, error):
        names = [device.id for device in board.devices] or [board.name]
        return [
            Reading(name, driver.time, health=error.health, error=str(error), xids=error.xids.get(name, ()))
            for name in names
        ]

    def usage(self, device_id, start, seconds):
        """What a run that had the device to itself in this time is charged."""
        ledger, run = Ledger(), RunAccount(RunIdentity("run", start), [Holding(device_id, 1.0)])
        waiting = list(self.readings[device_id])

        def add_until(time):
            while waiting and waiting[0].time < time:
                ledger.add(waiting.pop(0), {})

        add_until(start)
        ledger.bind(run, run.holdings[0], self.devices[device_id])
        add_until(start + seconds)
        run.stop(start + seconds)
        add_until(start + seconds + 2)
        return usage_of(run, start + seconds + 2)


def assert_replays_right(path):
    """Its readings are sound, and give the figures of the loads that selftest put on the GPU."""
    replay = Replay(path)
    assert replay.readings or replay.fault
    for readings in replay.readings.values():
        assert_sound(readings, replay.longest_read)
    context = None
    for load in replay.header.get("loads", ()):
        usage = replay.usage(replay.header["device"], load["start"], load["seconds"])
        context = usage.memory if context is None else context
        average = load["busy_seconds"] / load["seconds"]
        assert usage.average == pytest.approx(average, abs=known.tolerance(load["seconds"])), usage
        assert usage.memory - context == pytest.approx(load["mib"], abs=16), usage
        assert usage.reason is None, usage
    return replay
