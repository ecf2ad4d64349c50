"""Reads our attributes from a job's or a slot's ad, given as a dict with lower-case names.

Owners can edit their ads, so no value is trusted to have the type or the size that it should.
"""

from __future__ import annotations

from functools import lru_cache
from typing import Annotated, Any, Optional, TypeVar, Union

from msgspec import Meta, Struct, ValidationError, convert, field, structs

from condor_gpu_monitor.common.attributes import declared, values
from condor_gpu_monitor.common.attributes.values import (
    CLOCK_SKEW,
    NUMBERS,
    ROUNDING,
    gpu_ids,
    nested_ads,
    number,
    text,
    within,
)

__all__ = ["CLOCK_SKEW", "NUMBERS", "ROUNDING", "gpu_ids", "nested_ads", "number", "text", "within"]

# msgspec checks values against these as it reads them. Python 3.9 can't evaluate `X | None` for it.
Text = Optional[Annotated[str, Meta(min_length=1)]]
Flag = Optional[bool]
Amount = Union[Annotated[int, Meta(ge=0, le=10**15)], Annotated[float, Meta(ge=0, le=1e15)]]
MaybeAmount = Optional[Amount]
Date = Union[Annotated[int, Meta(ge=0, le=10**10)], Annotated[float, Meta(ge=0, le=1e10)]]
MaybeDate = Optional[Date]
_Part = Optional[Annotated[float, Meta(ge=0, le=ROUNDING)]]
_Share = Annotated[float, Meta(ge=1e-4, le=1)]


class Throttled(Struct, frozen=True, gc=False, rename="pascal"):
    """The fractions of a run in which a device was throttled, as an ad gives them."""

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
    mostly_idle_since: MaybeDate = None  # by the execute node's clock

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
    mostly_idle_since: MaybeDate = None
    partly_idle_since: MaybeDate = None
    cut: bool = False  # condor_adstash kept only its first members

    def is_left_over(self, start: float, restarted: bool) -> bool:
        """Whether it is of a run before the one that began at `start` by the access point's clock."""
        return values.is_left_over(self.start, self.seconds, start, restarted)


_DetailOrJunk = Union[Detail, str, None]


class Figures(Struct, gc=False):
    """The job attributes of docs/attributes.md. The averages are as found: pass them through `within`."""

    average: Any = field(default=None, name=declared.AVERAGE.key)
    sm_average: Any = field(default=None, name=declared.SM_AVERAGE.key)
    coverage: Any = field(default=1, name=declared.COVERAGE.key)
    memory: MaybeAmount = field(default=None, name=declared.MEMORY.key)  # MiB
    energy: MaybeAmount = field(default=None, name=declared.ENERGY.key)  # joules
    reason: Text = field(default=None, name=declared.REASON.key)
    errors: Text = field(default=None, name=declared.ERRORS.key)
    # None without this monitor, and a string where it is damaged.
    detail: _DetailOrJunk = field(default=None, name=declared.DETAIL.key)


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
        if name == declared.DETAIL.key and type(value) is dict:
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
    """The GPU of a `condor_gpu_discovery` device name, such as "NVIDIA A100-SXM4-40GB MIG 3g.20gb"."""
    return Gpu(**values.parse_device_name(name)._asdict())
