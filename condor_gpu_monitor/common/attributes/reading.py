"""Reads our attributes from a job's or a slot's ad, given as a dict with lower-case names.

Owners can edit their ads, so no value is trusted to have the type or the size that it should.
"""

from __future__ import annotations

import re
from functools import lru_cache
from typing import Annotated, Any, Optional, TypeVar, Union

from msgspec import Meta, Struct, ValidationError, convert, field, structs

NUMBERS = int, float
# An average may pass the number of GPUs by this factor, through rounding, and still be possible.
ROUNDING = 1.02
# How far an execute node's clock may be behind the access point's, in seconds.
CLOCK_SKEW = 300

# msgspec checks values against these as it reads them. Python 3.9 can't evaluate `X | None` for it.
Text = Optional[Annotated[str, Meta(min_length=1)]]
Flag = Optional[bool]
Amount = Union[Annotated[int, Meta(ge=0, le=10**15)], Annotated[float, Meta(ge=0, le=1e15)]]
MaybeAmount = Optional[Amount]
Date = Union[Annotated[int, Meta(ge=0, le=10**10)], Annotated[float, Meta(ge=0, le=1e10)]]
MaybeDate = Optional[Date]
_Part = Optional[Annotated[float, Meta(ge=0, le=ROUNDING)]]
_Share = Annotated[float, Meta(ge=1e-4, le=1)]

_SLICE = re.compile(r"(.*?)\s*\bMIG[ _-]((?:\d+c\.)?\dg\.(\d+)gb\S*)")
_FOUR_UNIT_BOARD = re.compile(r"\bA30\b|\bRTX PRO\b")


def number(value: Any) -> float | None:
    """`value` if it is a number of a believable size. NaN is not."""
    return value if type(value) in NUMBERS and -1e15 < value < 1e15 else None


def text(value: Any) -> str | None:
    """`value` if it is a string that isn't empty."""
    return value if type(value) is str and value else None


def within(value: Any, most: float) -> float | None:
    """`value` if it is a number from 0 to `most`, give or take rounding."""
    if type(value) in NUMBERS and 0 <= value <= most * ROUNDING:
        return value if value < most else most
    return None


def nested_ads(value: Any) -> list[dict[str, Any]]:
    """The ads in a list; none for anything else."""
    return [item for item in value if type(item) is dict] if type(value) is list else []


def gpu_ids(assigned: Any) -> list[str]:
    """The ids in an `AssignedGPUs`."""
    return assigned.replace(",", " ").split() if type(assigned) is str else []


class Throttled(Struct, frozen=True, gc=False, rename="pascal"):
    """The parts of a run in which a device's clock was held down."""

    looks: MaybeAmount = None
    heat: _Part = None
    power_brake: _Part = None
    power_cap: _Part = None
    clock: MaybeAmount = None
    max_clock: MaybeAmount = None


_MaybeThrottled = Optional[Throttled]


class Gpu(Struct, frozen=True, gc=False, omit_defaults=True, rename="pascal"):
    """One device, from an ad in `GPUsDetailUsage.Devices` or `GPUsStatus`. What is not known is None."""

    id: Text = None  # as in AssignedGPUs
    uuid: Text = None
    model: Text = None  # the board's, also for a slice
    profile: Text = None  # a slice's kind, such as 3g.20gb
    share: _Share = 1.0  # of the board
    average: _Part = None
    sm_average: _Part = field(default=None, name="SMAverage")
    memory: MaybeAmount = None  # the run's peak, in MiB
    memory_total: MaybeAmount = None  # MiB
    source: Text = None
    reason: Text = None
    throttled: _MaybeThrottled = None

    def _replace(self, **changes: Any) -> Gpu:
        return structs.replace(self, **changes)


UNKNOWN_GPU = Gpu()


class Detail(Struct, gc=False, rename="pascal"):
    """`GPUsDetailUsage`. Dates are Unix times by the execute node's clock."""

    start: MaybeDate = None
    seconds: MaybeAmount = None
    suspended: MaybeAmount = None  # seconds, which are not in `seconds`
    updated: MaybeDate = None
    idle_since: MaybeDate = None
    final: Flag = None
    backfill: bool = False
    devices: tuple[Gpu, ...] = ()
    cut: bool = False  # condor_adstash kept only its first members

    def is_left_over(self, start: float, restarted: bool) -> bool:
        """Whether it is of a run before the one that began at `start` by the access point's clock."""
        if self.start is None or self.start >= start - 1:
            return False
        # A slow clock also puts `Start` early, but then most of the figures' time is within this run.
        middle = self.start + (self.seconds or 0) / 2
        return self.start < start - CLOCK_SKEW or (restarted and middle < start)


_DetailOrJunk = Union[Detail, str, None]


class Figures(Struct, gc=False):
    """The job attributes of docs/attributes.md. The averages are as found: pass them through `within`."""

    average: Any = field(default=None, name="gpusaverageusage")
    sm_average: Any = field(default=None, name="gpussmaverageusage")
    coverage: Any = field(default=1, name="gpuscoverageusage")
    memory: MaybeAmount = field(default=None, name="gpusmemoryusage")  # MiB
    energy: MaybeAmount = field(default=None, name="gpusenergyusage")  # joules
    reason: Text = field(default=None, name="gpusreasonusage")
    errors: Text = field(default=None, name="gpuserrorsusage")
    # None without this monitor, and a string where it is damaged.
    detail: _DetailOrJunk = field(default=None, name="gpusdetailusage")


_Kind = TypeVar("_Kind", bound=Struct)


def read(ad: dict[str, Any], kind: type[_Kind]) -> _Kind:
    """`ad` as a `kind`. A value that doesn't fit its field is empty if that can be, and otherwise absent."""
    try:
        return convert(ad, kind)
    except ValidationError:
        pass
    kept = {}
    for name in kind.__struct_encode_fields__:
        value = ad.get(name)
        if name == "gpusdetailusage" and type(value) is dict:
            value = read(value, Detail)
        elif name == "Devices":
            value = [read(device, Gpu) for device in nested_ads(value)]
        for candidate in () if value is None else (value, ""):
            try:
                convert({name: candidate}, kind)
            except ValidationError:
                continue
            kept[name] = candidate
            break
    return convert(kept, kind)


@lru_cache(maxsize=1024)
def named_gpu(name: str | None) -> Gpu:
    """From a device name of `condor_gpu_discovery`, such as "NVIDIA A100-SXM4-40GB MIG 3g.20gb"."""
    found = _SLICE.match(name) if name and len(name) < 300 else None
    if not found:
        return Gpu(model=name)
    model, profile = found[1] or None, found[2]
    # A compute instance, as in 1c.3g.20gb, has the units of its first number.
    share = int(profile[0]) / (4 if _FOUR_UNIT_BOARD.search(model or "") else 7)
    size = number(int(found[3]) * 1024)
    return Gpu(model=model, profile=profile, share=min(share, 1.0) or 1.0, memory_total=size)
