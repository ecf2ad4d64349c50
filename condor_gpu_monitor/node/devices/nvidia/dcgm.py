"""Profiling counters from the site's running nv-hostengine, for GPUs that have no GPM.

Before Hopper, DCGM and a profiler such as Nsight share one lock for the whole host, and the first to ask
keeps it. So we only ever watch fields: a watch fails while a profiler has the lock, and gives blanks after
`dcgmi profile --pause`, which we never undo. When a profiler starts, we end our watches.
"""

from __future__ import annotations

import sys
import threading
import time

from condor_gpu_monitor.common.host import clock
from condor_gpu_monitor.common.model import Device
from condor_gpu_monitor.node.devices.nvidia.dcgm_output import (
    FIELDS,
    Key,
    Measured,
    Rows,
    parse_fields,
    parse_gpus,
    parse_instances,
)
from condor_gpu_monitor.node.devices.nvidia.dcgm_process import DcgmError, Dcgmi, DmonProcess
from condor_gpu_monitor.node.devices.nvidia.profilers import Profilers

UNWANTED_AFTER_SECONDS = 15.0
RECHECK_SECONDS = 60.0
LONGEST_RETRY_SECONDS = 30.0
# Long enough not to slip in between two runs of a user's profiler.
PROFILER_RETRY_SECONDS = 300.0
# A profiler needs the counters once its program has started CUDA, which takes longer than this.
_KEEP_EVERY = 0.25
_ENTITIES_A_WATCH = 64
_ROW_OVERDUE_SECONDS = 0.7


class _Model:
    """The GPUs of one model. DCGM refuses a watch over mixed models, or with a field that one lacks."""

    def __init__(self) -> None:
        self.asked: dict[Key, float] = {}
        self.watches: list[DmonProcess] = []
        self.ending: list[DmonProcess] = []
        self.quiet: set[Key] = set()
        self.unknown: set[Key] = set()
        self.error: str | None = None
        # Counts the signs that instances have changed, which may renumber the others.
        self.changes = 0
        self.changes_handled = 0
        self.next_check = 0.0
        self.retry_at = 0.0
        self.failures = 0

    def rows(self, key: Key) -> Rows | None:
        return next((watch.rows[watch.names[key]] for watch in self.watches if key in watch.names), None)


class Dcgm:
    """Keeps a `dcgmi dmon` running for each model of GPU that is asked for, and hands out its rows."""

    def __init__(self, dcgmi: str) -> None:
        self._dcgmi = Dcgmi(dcgmi)
        self._lock = threading.Lock()
        self._models: dict[str, _Model] = {}
        self._wake = threading.Event()
        self._profilers = Profilers()
        self._supervisor: threading.Thread | None = None

    @property
    def error(self) -> str | None:
        """Why some GPU's counters are missing."""
        with self._lock:
            errors = (_error(name, model) for name, model in self._models.items())
            return next((error for error in errors if error), None)

    def take(self, parent: Device, instance_id: int | None) -> Measured:
        """The spans since the last take for a GPU or one GPU instance, and why any metric has none."""
        key, now = (parent.id, instance_id), clock.now()
        with self._lock:
            model = self._models.get(parent.model) or self._models.setdefault(parent.model, _Model())
            is_new = key not in model.asked
            model.asked[key] = now
            if is_new or _has_gone_quiet(model, parent.id):
                model.changes += 1
                self._wake.set()
            if self._supervisor is None:
                self._supervisor = threading.Thread(target=self._supervise, name="dcgm", daemon=True)
                self._supervisor.start()
            rows = model.rows(key)
            if rows is None:
                failed = model.error is not None or key in model.unknown
                return {}, dict.fromkeys(FIELDS.values(), "no-counters" if failed else "not-measured")
            return rows.take() if model.changes == model.changes_handled else ({}, {})

    def _supervise(self) -> None:
        stay_away_until = 0.0
        while True:
            if self._wake.wait(_KEEP_EVERY):
                time.sleep(0.05)  # for the rest of this poll to say what it wants
                self._wake.clear()
            with self._lock:
                models = list(self._models.values())
            if self._profilers.running():
                stay_away_until = clock.now() + PROFILER_RETRY_SECONDS
            for model in models:
                try:
                    self._tend(model, stay_away_until)
                except DcgmError as error:
                    self._fail(model, str(error))
                except Exception as error:  # this thread's end would be the end of all counters
                    sys.excepthook(type(error), error, error.__traceback__)
                    self._fail(model, repr(error))

    def _tend(self, model: _Model, stay_away_until: float) -> None:
        now = clock.now()
        with self._lock:
            model.asked = {key: at for key, at in model.asked.items() if now - at < UNWANTED_AFTER_SECONDS}
            wanted, changes = list(model.asked), model.changes
        model.ending = [watch for watch in model.ending if not watch.stop()]
        if not wanted:
            self._stop(model)
            model.error = None
            return
        if now < stay_away_until:
            model.error = "the counters are left to a user's profiler"
            self._stop(model)
            return
        for watch in model.watches:
            if failure := watch.failure():
                raise DcgmError(failure)
            if watch.last_row - watch.started > 1:
                model.error, model.failures = None, 0
        if now < model.retry_at or model.ending:
            return
        if not model.watches or changes != model.changes_handled or now >= model.next_check:
            self._match_entities(model, wanted)
            model.changes_handled = changes
            # The engine learns of a new instance a little after NVML does.
            model.next_check = now + (5.0 if model.unknown else RECHECK_SECONDS)

    def _match_entities(self, model: _Model, wanted: list[Key]) -> None:
        names = parse_gpus(self._dcgmi.ask("discovery", "-l"))
        watched = {key: name for watch in model.watches for key, name in watch.names.items()}
        if any(instance is not None for _, instance in [*wanted, *watched]):
            names.update(parse_instances(self._dcgmi.ask("discovery", "-c")))
        known = [key for key in wanted if key in names and (key[0], None) in names]
        model.unknown = set(wanted) - set(known)
        if not known:
            raise DcgmError(_unknown(wanted[0]))
        if watched.keys() >= set(known) and watched.items() <= names.items():
            return
        self._stop(model)
        if model.ending:
            raise DcgmError("dcgmi dmon does not end; restart nv-hostengine")
        gpu_number = names[known[0][0], None].split()[1]
        fields = parse_fields(self._dcgmi.ask("profile", "-l", "-i", gpu_number))
        if not fields:
            raise DcgmError("DCGM has no profiling counters for this model")
        for first in range(0, len(known), _ENTITIES_A_WATCH):
            part = {key: names[key] for key in known[first : first + _ENTITIES_A_WATCH]}
            model.watches.append(DmonProcess(self._dcgmi, part, fields, self._lock))

    def _stop(self, model: _Model) -> None:
        with self._lock:
            watches, model.watches, model.quiet = model.watches, [], set()
        model.ending += [watch for watch in watches if not watch.stop()]

    def _fail(self, model: _Model, error: str) -> None:
        delay = min(2.0 ** min(model.failures, 10), LONGEST_RETRY_SECONDS)
        if "third-party profiling module" in error.lower() or "resource is in use" in error:
            error += ". A profiler or a second DCGM probably has the counters"
            delay = PROFILER_RETRY_SECONDS
        elif any(
            words in error for words in ("metric groups", "no profiling counters", "not currently loaded")
        ):
            error += ". Before Hopper, DCGM 4 needs the package datacenter-gpu-manager-4-proprietary"
            # A model without counters won't gain them, but an engine restarted as root may.
            delay = min(2.0 ** min(model.failures, 10), PROFILER_RETRY_SECONDS)
        model.error, model.retry_at = error, clock.now() + delay
        model.failures += 1
        self._stop(model)


def _has_gone_quiet(model: _Model, uuid: str) -> bool:
    """Whether one more of this GPU's instances has stopped giving values, as a destroyed one does."""
    found = False
    for watch in model.watches:
        for key, name in watch.names.items():
            if key[0] != uuid or key[1] is None:
                continue
            rows = watch.rows[name]
            if rows.blank or watch.last_row - (rows.last_time or watch.last_row) > _ROW_OVERDUE_SECONDS:
                found = found or key not in model.quiet
                model.quiet.add(key)
            else:
                model.quiet.discard(key)
    return found


def _unknown(key: Key) -> str:
    instance = "" if key[1] is None else f"GPU instance {key[1]} of "
    return f"nv-hostengine does not list {instance}{key[0]}; it must run as root, and may need a restart"


def _error(name: str, model: _Model) -> str | None:
    if model.error:
        return f"{name}: {model.error}"
    rows = [rows for key in model.asked if (rows := model.rows(key))]
    if rows and all(each.blank for each in rows):
        return f"{name}: DCGM gives blank values, as it does until `dcgmi profile --resume` after a pause"
    if any(each.profiler_stopped for each in rows):
        return f"{name}: DCGM's profiler reads 0 on a busy GPU; restart nv-hostengine"
    return next((f"{name}: {_unknown(key)}" for key in model.asked if key in model.unknown), None)
