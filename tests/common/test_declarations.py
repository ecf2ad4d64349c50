"""Whatever repeats the declarations of attributes and reasons agrees with them."""

import json
import re

import pytest

from condor_gpu_monitor.common.attributes import adstash, declared, reading
from condor_gpu_monitor.common.attributes.job import job_attributes
from condor_gpu_monitor.common.model import (
    JOB_COUNTERS,
    Device,
    DeviceUsage,
    IdlePeriod,
    RunUsage,
    ThrottledFractions,
)
from condor_gpu_monitor.common.reasons import Reason
from tests.support.cache import CHECKOUT

DOC = (CHECKOUT / "docs/attributes.md").read_text()
TABLES = {"Attribute": declared.JOB_ATTRIBUTES, **{f"In `{n}`": m for n, m in declared.MEMBERS.items()}}


def table(attributes):
    return "".join(f"| `{a.name}` | {a.type}{a.unit and ', ' + a.unit} | {a.meaning} |\n" for a in attributes)


@pytest.mark.parametrize("heading", TABLES)
def test_the_docs_have_each_attribute_as_it_is_declared(heading):
    found = DOC.partition(f"| {heading} | Type | Meaning |\n|---|---|---|\n")[2].partition("\n\n")[0]
    assert found + "\n" == table(TABLES[heading])


def test_the_docs_explain_each_reason_and_no_other():
    section = DOC.partition("## Reasons")[2].partition("\n## ")[0]
    cells = "".join(re.findall(r"^\| (`.*?`) \|", section, re.MULTILINE))
    assert sorted(re.findall(r"`(.*?)`", cells)) == sorted(Reason)


def everything_written():
    counters = dict.fromkeys(JOB_COUNTERS, 0.5)
    device = Device("MIG-1", "H100", "nvidia", memory_total=100, profile="1g.10gb", max_sm_clock=1410)
    throttled = ThrottledFractions(3, 0.1, 0.2, 0.3, 700)
    used = DeviceUsage(
        "MIG-1", device, 1, 0.5, 10, counters, 9, "gpm", None, ("mps",), (13,), 1, 3, throttled
    )
    usage = RunUsage(1, 2, True, 0.5, 10, 0.5, counters, 9, 1, 1, 2, "mps", (used,), 0, [IdlePeriod(1)])
    return {**job_attributes(usage, False, 3, 0), declared.TIMELINE.name: "1,"}


def paths(tree, below):
    found = set()
    for name, value in tree.items():
        found |= {name, *(f"{name}.{path}" for path in paths(below(value) or {}, below))}
    return found


def test_the_adstash_fields_are_those_that_we_write():
    def members(value):
        value = value[0] if isinstance(value, list) else value
        return value if isinstance(value, dict) else None

    mapped = paths(json.loads(adstash.custom_field_properties()), lambda field: field.get("properties"))
    assert mapped == paths(everything_written(), members)
    assert {"GPUsDetailUsage.Suspended", "GPUsDetailUsage.Devices.MemoryGap"} <= mapped


@pytest.mark.parametrize(
    ("struct", "ad"),
    [
        (reading.Detail, "GPUsDetailUsage"),
        (reading.Gpu, "Devices"),
        (reading.Throttled, "Throttled"),
    ],
)
def test_the_reader_asks_only_for_declared_members(struct, ad):
    # `Cut` is the reader's own mark.
    assert set(struct.__struct_encode_fields__) - {"Cut"} <= {member.name for member in declared.MEMBERS[ad]}
