"""The quarantine's transitions, and the text in which the startd keeps its causes."""

import classad2
import pytest

from condor_gpu_monitor.node.monitor.quarantine.offline_list import as_knob, from_knob, plain_detail
from condor_gpu_monitor.node.monitor.quarantine.signs import STALE_KNOB, stale_limit
from condor_gpu_monitor.node.monitor.quarantine.states import Case, Cause, Sign, Standing, case_after

LOST, HUNG, XID = Cause("lost", "gone"), Cause("hung", "stuck"), Cause("xid", "Xid 119")
WELL, UNKNOWN = Sign.HEALTHY, Sign.UNKNOWN


def after(*spells, case=None):
    """Each spell is a sign and its seconds, with a look every second."""
    case = case or Case()
    for sign, seconds in spells:
        for _ in range(seconds):
            case = case_after(case, sign, 1.0)
    return case


@pytest.mark.parametrize(
    ("spells", "standing"),
    [
        ([(XID, 1)], Standing.OUT),
        ([(LOST, 7)], Standing.OUT),
        ([(HUNG, 14)], Standing.SUSPECT),
        ([(HUNG, 14), (WELL, 1)] * 5, Standing.IN_SERVICE),
        ([(HUNG, 5), (UNKNOWN, 100)], Standing.SUSPECT),
        ([(Cause("stale-context", ""), 25), (HUNG, 2)], Standing.SUSPECT),
        ([(UNKNOWN, 100)], Standing.IN_SERVICE),
        ([(XID, 1), (UNKNOWN, 100)], Standing.OUT),
        ([(XID, 1), (WELL, 15), (UNKNOWN, 100)], Standing.ON_PROBATION),
        ([(XID, 1), (WELL, 15), (HUNG, 1), (WELL, 15)], Standing.ON_PROBATION),
        ([(XID, 1), (WELL, 25)], Standing.IN_SERVICE),
    ],
)
def test_standing(spells, standing):
    assert after(*spells).standing is standing


def test_a_flapping_gpu_stays_out_longer_each_time_until_it_has_served_an_hour():
    case, waits = Case(), []
    for served in [1] * 9 + [3700, 0]:
        case, looks = case_after(case, XID, 1.0), 0
        while case.is_out:
            case, looks = case_after(case, WELL, 20.0), looks + 1
        waits.append(20 * (looks - 1))
        case = case_after(case, WELL, served)
    assert waits == [20, 40, 80, 160, 320, 640, 1280, 2560, 3600, 3600, 20]


@pytest.mark.parametrize("name", ["", "$(START) $ENV(X)", 'a"; Since = 2 ] # \\', "é\n\0\udcff", "x" * 999])
def test_a_users_text_stays_text_in_the_knob(name):
    ids = [f"MIG-{number:036}" for number in range(14)]
    entries = [{"condor_ids": ids, "cause": "stale-context", "detail": plain_detail(name), "since": 1}]
    knob = as_knob(entries)
    assert from_knob(knob) == entries and not set(knob) & set("$\\\n#")
    ads = classad2.ExprTree(knob).eval()
    assert ",".join(ad["Ids"] for ad in ads) == ",".join(ids) and ads[0]["Detail"] == plain_detail(name)


@pytest.mark.parametrize(
    ("text", "limit"), [("", None), ("25", 0.25), ('"50%"', 0.5), ("0", None), ("nan", None), ("half", None)]
)
def test_the_stale_limit(text, limit):
    found, complaint = stale_limit({STALE_KNOB: text})
    assert found == limit and bool(complaint) == bool(text and not limit)
