"""Asks each schedd which kinds of GPU jobs wait, and how many of each."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from functools import partial

import htcondor2
from msgspec import Struct, structs

from condor_gpu_monitor.common.attributes.reading import number, text
from condor_gpu_monitor.pool.ads.classads import UNEVALUATED, Ad, from_classad
from condor_gpu_monitor.pool.ads.groups import group_of
from condor_gpu_monitor.pool.ads.parallel import Failure, ask_each
from condor_gpu_monitor.pool.archive.sampling import MaybeFloat, MaybeText
from condor_gpu_monitor.pool.history.schedds import connect

# Jobs of the scheduler, grid and local universes need no slot, and a routed job waits as its copy.
_WAITS = (
    "JobStatus == 1 && JobUniverse != 7 && JobUniverse != 9 && JobUniverse != 12"
    " && isUndefined(RoutedToJobId)"
    ' && ((RequestGPUs > 0) ?: regexp("TARGET|Total", unparse(RequestGPUs), "i"))'
)
# The schedd tests each group against the constraint too, so these include all that it names.
_GROUPED_BY = """
    JobStatus JobUniverse RoutedToJobId Owner AcctGroup AccountingGroup ProjectName
    RequestGPUs RequestCpus RequireGPUs GPUsMinMemory GPUsMinCapability GPUsMaxCapability
""".split()  # noqa: SIM905


class Demand(Struct, frozen=True, gc=False):
    """A row of `demand`, without its times. docs/archive.md describes the columns."""

    schedd: str
    owner: MaybeText = None
    acct_group: MaybeText = None
    project: MaybeText = None
    gpus: MaybeFloat = None
    cpus: MaybeFloat = None
    min_memory: MaybeFloat = None
    min_capability: MaybeFloat = None
    max_capability: MaybeFloat = None
    require_gpus: MaybeText = None
    jobs: MaybeFloat = None  # None where the schedd did not answer


def waiting_jobs(locations: Mapping[str, Ad], silent: Iterable[str], timeout: float) -> list[Demand]:
    """The demand at the schedds whose ads are `locations`, and a row for each that is or proves silent."""
    found = list(map(Demand, silent))
    questions = {name: partial(_ask, name, location) for name, location in locations.items()}
    for name, answer in ask_each(questions, timeout):
        found += [Demand(name)] if isinstance(answer, Failure) else answer
    return found


def _ask(name: str, location: Ad) -> Iterator[list[Demand]]:
    """The schedd sends one ad for each kind of job, however long its queue is."""
    groups = connect(location).query(_WAITS, _GROUPED_BY, opts=htcondor2.QueryOpt.GroupBy)
    counts: Counter[Demand] = Counter()
    for group in groups:
        ad = from_classad(group, [*_GROUPED_BY, "JobCount", f"RequireGPUs{UNEVALUATED}"])
        owner = text(ad.get("owner"))
        kind = Demand(
            name,
            owner,
            text(ad.get("acctgroup")) or group_of(text(ad.get("accountinggroup")), owner),
            text(ad.get("projectname")),
            number(ad.get("requestgpus")) or 1,  # An expression that needs a slot gets at least one.
            number(ad.get("requestcpus")),
            number(ad.get("gpusminmemory")),
            number(ad.get("gpusmincapability")),
            number(ad.get("gpusmaxcapability")),
            text(ad.get(f"requiregpus{UNEVALUATED}")),
        )
        counts[kind] += int(number(ad.get("jobcount")) or 0)
    yield [structs.replace(kind, jobs=count) for kind, count in counts.items() if count]
