"""Compares our figures with the known loads and nvidia-smi. docs/selftest.md has the tolerances."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from condor_gpu_monitor.admin.selftest.result import FAIL, PASS, UNCHECKED, Check, Totals
from condor_gpu_monitor.admin.selftest.runner import Run
from condor_gpu_monitor.admin.selftest.smi import SmiFigures, SmiSample, summarize
from condor_gpu_monitor.common.attributes import declared
from condor_gpu_monitor.common.attributes.values import nested_ads, number, text
from condor_gpu_monitor.common.model import Device, Span
from condor_gpu_monitor.common.reasons import Reason

KNOWN, SMI = "load", "nvidia-smi"
# An allocation brings its page tables, and nvidia-smi rounds up.
_MIB_TOLERANCE = 16.0
_LAG_TOLERANCE = 0.4
# nvidia-smi's samples are coarser than the ring's, and no one promises how blocks spread over a GPU.
_COARSE = 0.05


def _average_tolerance(seconds: float) -> float:
    return 0.02 + 0.4 / seconds


def _energy_tolerance(joules: float | None, watts_swing: float) -> float:
    """Return the joules by which we may differ from nvidia-smi, whose power may be a mean over a second."""
    return 0.1 * (joules or 0.0) + watts_swing * 1.0


def compare(
    load: str, figure: str, ours: float | None, against: str, expected: float | None, tolerance: float
) -> Check:
    if expected is None:
        return Check(load, figure, against, UNCHECKED, ours, note="nothing to compare with")
    verdict = PASS if ours is not None and abs(ours - expected) <= tolerance else FAIL
    return Check(load, figure, against, verdict, ours, expected, tolerance)


def _absence(load: str, figure: str, found: str | None) -> Check:
    return Check(load, figure, "none", FAIL if found else PASS, note=found or "")


def check_runs(
    runs: Sequence[Run], device: Device, samples: Sequence[SmiSample], utilization: Sequence[Span]
) -> Iterator[Check]:
    # nvidia-smi reads a slice's whole board, so only its power says anything about the slice.
    is_whole = device.parent_id is None
    for run in runs:
        usage, work, row = run.usage, run.work, partial(compare, run.name)
        smi = summarize(samples, usage.start, usage.start + usage.seconds, work.start)
        average, tolerance = work.busy_seconds / usage.seconds, _average_tolerance(usage.seconds)
        yield row("average", usage.average, KNOWN, average, tolerance)
        if is_whole:
            yield row("average", usage.average, SMI, smi.average, tolerance + _COARSE)
        if work.mib:
            yield row("peak MiB", usage.memory, KNOWN, _with_context(runs, work.mib), _MIB_TOLERANCE)
        if is_whole:
            yield row("peak MiB", usage.memory, SMI, smi.peak, _MIB_TOLERANCE)
        joules = None if smi.joules is None else smi.joules * device.share
        yield row(
            "energy J", usage.energy, SMI, joules, _energy_tolerance(joules, smi.watts_swing * device.share)
        )
        if usage.counters["sm_activity"] is not None or Reason.BAD_VALUES in usage.devices[0].reasons:
            yield row("SM activity", usage.counters["sm_activity"], KNOWN, average, tolerance + _COARSE)
        # Only the ring's samples carry the driver's own dates.
        if run.name == "burst" and usage.devices[0].source == "nvml":
            yield row("lag s", _lag(run, utilization), KNOWN, 0.0, _LAG_TOLERANCE)
        if usage.reason or usage.memory is None:
            yield _absence(run.name, "reason", usage.reason or "no peak")
    if runs:
        met = [gpu for run in runs for gpu in run.usage.devices]
        errors = [f"Xid {xid}" for gpu in met for xid in gpu.xids]
        errors += [f"ECC {gpu.ecc_errors}" for gpu in met if gpu.ecc_errors]
        yield _absence("all", "GPU errors", ", ".join(errors))


def _with_context(runs: Sequence[Run], mib: int) -> float | None:
    context = runs[0].usage.memory
    return None if context is None else context + mib


def _lag(run: Run, utilization: Sequence[Span]) -> float | None:
    """Return the seconds by which our readings date the load's work later than it happened."""
    spans = [span for span in utilization if run.work.start < (span.start + span.end) / 2 < run.work.end]
    busy = sum(value * (end - start) for start, end, value in spans)
    moment = sum(value * (end - start) * (start + end) / 2 for start, end, value in spans)
    return moment / busy - run.work.middle if busy and run.work.middle else None


def totals_of(runs: Sequence[Run], samples: Sequence[SmiSample], start: float, end: float) -> Totals:
    """Sum all loads from `start` to `end`. Before and after nvidia-smi's samples, the GPU counts as idle."""
    powered = [sample for sample in samples if sample.watts is not None]
    smi, joules = SmiFigures(), None
    if powered:
        smi = summarize(samples, powered[0].time, powered[-1].time)
        unseen = (powered[0].watts or 0.0) * (powered[0].time - start)
        unseen += (powered[-1].watts or 0.0) * (end - powered[-1].time)
        joules = None if smi.joules is None else smi.joules + unseen
    peak = _with_context(runs, max(run.work.mib for run in runs))
    return Totals(end - start, sum(run.work.busy_seconds for run in runs), peak, joules, smi.watts_swing)


def check_history(ad: Mapping[str, Any], totals: Totals) -> Iterator[Check]:
    """Check the figures that the node's own monitor put into the job's ad, whose names are in lower case."""
    row = partial(compare, "history")
    [detail] = nested_ads([ad.get(declared.DETAIL.key)]) or [{}]
    average, tolerance = totals.busy_seconds / totals.seconds, _average_tolerance(totals.seconds)
    yield row("average", number(ad.get(declared.AVERAGE.key)), KNOWN, average, tolerance)
    yield row("peak MiB", number(ad.get(declared.MEMORY.key)), KNOWN, totals.peak, _MIB_TOLERANCE)
    devices = nested_ads(detail.get("Devices")) or [{}]
    share = number(devices[0].get("Share")) or 1.0
    joules = None if totals.board_joules is None else totals.board_joules * share
    tolerance = _energy_tolerance(joules, totals.watts_swing * share)
    yield row("energy J", number(ad.get(declared.ENERGY.key)), SMI, joules, tolerance)
    # The process lives on while it prints and exits.
    yield row("seconds", number(detail.get("Seconds")), KNOWN, totals.seconds, 1.0 + 0.02 * totals.seconds)
    absent = None if detail.get("Start") else "our monitor was not accounting on the node"
    yield _absence("history", "reason", text(ad.get(declared.REASON.key)) or absent)
