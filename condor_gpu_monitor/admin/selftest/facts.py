"""What a recording shows of how the driver behaves, where NVIDIA doesn't say."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from statistics import median

import pynvml

from condor_gpu_monitor.admin.selftest.recording import Call
from condor_gpu_monitor.admin.selftest.result import CallTiming
from condor_gpu_monitor.common.model import Reading
from condor_gpu_monitor.node.fitness import describe_quirks

_PREFIX = "NVML_ERROR_"
_ANSWERS = {code: name[len(_PREFIX) :] for name, code in vars(pynvml).items() if name.startswith(_PREFIX)}
_SAME_CLOCK_SECONDS = 60.0
_UINT = 0xFFFFFFFF
_QUIRK_QUESTIONS = {
    "stuck_utilization": "Utilization was stuck",
    "sample_lag": "The sample clock is off",
    "energy_counter_ratio": "The energy counter is wrong",
}


def answer_name(code: int | None) -> str:
    return "no answer" if code is None else "SUCCESS" if code == 0 else _ANSWERS.get(code, f"error {code}")


def timings(calls: Sequence[Call]) -> list[CallTiming]:
    """Summarize the calls by function, the slowest first."""
    by_name: dict[str, list[Call]] = {}
    for call in calls:
        # With a null pointer, a call only asks how much room its answer needs.
        if not call.was_cut_off:
            by_name.setdefault(call.name + " (size)" * (None in call.arguments), []).append(call)
    rows = []
    for name, made in by_name.items():
        times = [call.seconds * 1000 for call in made]
        answers = sorted({answer_name(call.code) for call in made})
        rows.append(CallTiming(name, len(made), round(median(times), 3), round(max(times), 3), answers))
    return sorted(rows, key=lambda row: -row.median_ms)


def ring_facts(calls: Sequence[Call], uuid: str, clocks: Mapping[str, float]) -> Iterator[tuple[str, str]]:
    """Yield findings on the device's ring of utilization samples. `clocks` is from a recording's header."""
    handles = {
        (call.client, call.arguments[0])
        for call in calls
        if call.name == "nvmlDeviceGetUUID" and call.code == 0 and call.out(1) == uuid
    }
    asked = [c for c in calls if c.name == "nvmlDeviceGetSamples" and (c.client, c.arguments[0]) in handles]
    sizes = [call.out(4) for call in asked if call.code == 0 and call.arguments[5] is None]
    reads = [call for call in asked if call.code == 0 and call.arguments[5] is not None and call.out(5)]
    if not reads:
        if asked:
            yield "Sample ring", "no samples: " + ", ".join(sorted({answer_name(c.code) for c in asked}))
        return
    samples = {
        row["timeStamp"] / 1e6: row["sampleValue"] & _UINT
        for call in reads
        for row in call.out(5)[: call.out(4)]
    }
    ages = [call.time + call.seconds - max(row["timeStamp"] for row in call.out(5)) / 1e6 for call in reads]
    yield "Sample clock", _clock(min(ages), clocks)
    stamps = sorted(samples)
    if len(stamps) > 1:
        yield "Sample period", f"{1000 * median(b - a for a, b in zip(stamps, stamps[1:])):.0f} ms"
    yield "Sample count for a null buffer", " to ".join(map(str, sorted({min(sizes), max(sizes)})))
    yield "Samples go on while idle", "yes" if 0 in samples.values() else "no"


def quirk_facts(readings: Sequence[Reading]) -> Iterator[tuple[str, str]]:
    """Yield, for each way in which drivers are known to mislead, whether a board's readings showed it."""
    seen = describe_quirks({k: v for reading in readings for k, v in (reading.quirks or {}).items()})
    for name, question in _QUIRK_QUESTIONS.items():
        yield question, f"yes: {'; '.join(seen[name])}" if name in seen else "not seen"


def _clock(least_age: float, clocks: Mapping[str, float]) -> str:
    named = {"Unix time": clocks["unix"], "time since boot": 0.0, "monotonic time": clocks["monotonic"]}
    for name, offset in named.items():
        if abs(least_age + offset) < _SAME_CLOCK_SECONDS:
            return f"{name}; the freshest sample was {least_age + offset:.2f} s old"
    return "none of the system's"
