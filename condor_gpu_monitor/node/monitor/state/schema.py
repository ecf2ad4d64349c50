"""The format of `state.json`: every saved field, under a name that doesn't change with the code's.

To save one more field, add a line. A state that lacks the field leaves it at its default.
"""

from __future__ import annotations

import binascii
from array import array
from collections.abc import Callable, Mapping
from functools import lru_cache
from operator import attrgetter
from typing import Any, NamedTuple

from condor_gpu_monitor.common.model import Device, IdlePeriod, Origin, ProcessId, RunIdentity, SlotJob
from condor_gpu_monitor.node.accounting.account import RunAccount
from condor_gpu_monitor.node.accounting.holding import Holding
from condor_gpu_monitor.node.accounting.memory import Peak
from condor_gpu_monitor.node.accounting.step_series import StepSeries
from condor_gpu_monitor.node.accounting.throttling import Throttling
from condor_gpu_monitor.node.accounting.timeline import ProcessTimeline
from condor_gpu_monitor.node.accounting.totals import Minute, Total
from condor_gpu_monitor.node.fitness import Unfit
from condor_gpu_monitor.node.monitor.tracking.starter import Starter
from condor_gpu_monitor.node.sampling.device_state import DeviceState
from condor_gpu_monitor.node.sampling.hardware import Hardware
from condor_gpu_monitor.node.startd.slots import Slot

# By field, its key in the file, where that is not its name.
_KEYS = {
    "busy_error": "busy_doubt",
    "flag": "doubt",
    "flagged_seconds": "doubts",
    "had_foreign_processes": "had_company",
    "identity": "claim",
    "intervals": "stretches",
    "power_error": "power_doubt",
    "steps": "course",
    "wrong_gpu_at": "strayed_at",
    "wrong_gpu_seconds": "stray_seconds",
}


class Form(NamedTuple):
    """How a value goes to JSON and back. None always stays None."""

    dump: Callable[[Any], Any]
    load: Callable[[Any], Any]


def _same(value: Any) -> Any:
    return value


def _list_of(form: Form) -> Form:
    dump = _same if form.dump is _same else lambda items: list(map(form.dump, items))
    return Form(dump, lambda items: list(map(form.load, items)))


def _dict_of(form: Form) -> Form:
    return Form(
        lambda items: {key: form.dump(item) for key, item in items.items()},
        lambda items: {key: form.load(item) for key, item in items.items()},
    )


def _row(kind: Callable[..., Any]) -> Form:
    """The form of a short tuple whose order never changes."""
    return Form(_same, lambda row: kind(*row))


def _record(build: Callable[[dict[str, Any]], Any], plain: str, **forms: Form) -> Form:
    """The form of an object with the fields `plain`, which JSON holds as they are, and `forms`."""
    names = [*plain.split(), *forms]
    keys = {name: _KEYS.get(name, name) for name in names}
    get_all = attrgetter(*names)

    def dump(value: Any) -> dict[str, Any]:
        fields = dict(zip(keys.values(), get_all(value)))
        for name, form in forms.items():
            if form.dump is not _same and fields[keys[name]] is not None:
                fields[keys[name]] = form.dump(fields[keys[name]])
        return fields

    def load(saved: Mapping[str, Any]) -> Any:
        fields = {name: saved[key] for name, key in keys.items() if key in saved}
        loaded = {
            name: form.load(fields[name]) for name, form in forms.items() if fields.get(name) is not None
        }
        return build({**fields, **loaded})

    return Form(dump, load)


def _named_tuple(kind: Any, **forms: Form) -> Form:
    """The form of a named tuple, with all its fields by name. A new field needs a default."""
    plain = " ".join(name for name in kind._fields if name not in forms)
    form = _record(lambda fields: kind(**fields), plain, **forms)
    # Those of ended runs stay in the cache too, so it is no larger than a big node needs.
    return form._replace(dump=lru_cache(maxsize=128)(form.dump))


def _object(make: Callable[[dict[str, Any]], Any], plain: str, **forms: Form) -> Form:
    """The form of an object that `make` creates, and on which the saved fields are then set."""

    def build(fields: dict[str, Any]) -> Any:
        made = make(fields)
        for name, value in fields.items():
            setattr(made, name, value)
        return made

    return _record(build, plain, **forms)


_TUPLE = Form(_same, tuple)
# The state is saved often, and JSON's own numbers would take ten times as long and three times the room.
_FLOATS = Form(
    lambda values: binascii.b2a_base64(array("f", values), newline=False).decode(),
    lambda text: array("d", array("f", binascii.a2b_base64(text))),
)
_DEVICE = _named_tuple(Device, aliases=_TUPLE)
ORIGIN = _named_tuple(Origin)

DEVICE_STATE = _object(
    lambda fields: DeviceState(fields["device"], fields["board"]),
    "board busy_seconds busy_through has_utilization lifetime_peak xids energy ecc_counter sm_idle_since",
    device=_DEVICE,
    hardware=_object(lambda _: Hardware(), "signs xids slowed_at slowed_for_long dead_of", unfit=_row(Unfit)),
)

_HOLDING = _object(
    lambda fields: Holding(fields["condor_id"], fields["share"]),
    "condor_id share unsplit_seconds busy_error power_error baseline had_foreign_processes idle_since "
    "last_reading as_expected_at source by_process health gap_causes flagged_seconds xids ecc_errors",
    device=_DEVICE,
    throttling=_row(Throttling),
    mostly_idle=_row(IdlePeriod),
    totals=_dict_of(_object(lambda _: Total(), "amount seconds through")),
    minutes=_list_of(_row(Minute)),
    steps=_object(
        lambda _: StepSeries(0.0),
        "start width level level_since seen_at",
        busy=_FLOATS,
        measured=_FLOATS,
        memory=_FLOATS,
    ),
    peak=_object(lambda _: Peak(), "mib seen_at longest_gap why_unknown missed_seconds why_missed flag"),
)

_RUN = _object(
    lambda fields: RunAccount(fields["identity"], fields["holdings"]),
    "marks start_seen is_checkpointing unseen_seconds wrong_gpu_seconds wrong_gpu_at",
    identity=_named_tuple(RunIdentity),
    holdings=_list_of(_HOLDING),
    timeline=_object(
        lambda _: ProcessTimeline(0.0),
        "earlier_seconds earlier_suspended",
        intervals=_list_of(_TUPLE),
        suspensions=_list_of(_TUPLE),
    ),
)

STARTER = _object(
    lambda fields: Starter(fields["process"], fields["seen"]),
    "seen guessed recorded_offset exited_pid",
    process=_row(ProcessId),
    job_process=_row(ProcessId),
    slot=_named_tuple(Slot, job=_named_tuple(SlotJob)),
    run=_RUN,
)
