"""The idle policy's expressions, as HTCondor's own configuration reader expands them."""

import time

import classad2
import htcondor2
import pytest

from tests.support.cache import CHECKOUT

MARK, HOLD = ((CHECKOUT / f"config.d/optional-idle-{name}.conf").read_text() for name in ("mark", "hold"))
KNOBS = "GPUsIdleMarked GPUsIdleHoldTime PREEMPT WANT_HOLD WANT_HOLD_REASON WANT_SUSPEND MAXJOBRETIREMENTTIME"


@pytest.fixture
def evaluate(command, monkeypatch):
    def evaluated(config=HOLD, idle=8000, age=5, detail=(), slot=(), job=()):
        monkeypatch.setenv("CONDOR_CONFIG", str(command.folder / command.file(config, "condor_config")))
        htcondor2.reload_config()
        now = int(time.time())
        figures = {"IdleSince": idle and now - age - idle, "Updated": now - age, **dict(detail)}
        state = {"Activity": "Busy", "GPUsHealth": "ok", "MyCurrentTime": now, "GPUsDetailUsage": figures}
        knobs = {name: classad2.ExprTree(htcondor2.param.get(name) or "undefined") for name in KNOBS.split()}
        machine = classad2.ClassAd({**state, **knobs, **dict(slot)})
        # The job's own ad has an earlier run's figures, which must not count.
        request = classad2.ClassAd(
            {"ClusterId": 7, "ProcId": 0, "RequestGPUs": 1, "GPUsDetailUsage": figures, **dict(job)}
        )
        return {name: classad2.ExprTree(name).eval(machine, request) for name in knobs}

    return evaluated


@pytest.mark.parametrize(
    "case, marked, held",
    [
        ({}, True, True),
        ({"idle": 7100}, True, False),
        ({"idle": 1700}, False, False),
        ({"idle": None}, False, False),
        ({"age": 90}, False, False),
        ({"config": MARK}, True, False),
        ({"detail": {"Final": True}}, False, False),
        ({"slot": {"GPUsDetailUsage": None}}, False, False),
        ({"slot": {"GPUsReasonUsage": "partial"}}, False, False),
        ({"slot": {"GPUsHealth": "hung"}}, False, False),
        ({"slot": {"Activity": "Suspended"}}, False, False),
        ({"slot": {"GPUsReasonUsage": "stops-early"}}, True, True),
        ({"job": {"RequestGPUs": 0}}, True, False),
        ({"job": {"InteractiveJob": True}}, False, False),
        ({"job": {"RoutedFromJobId": "1.0"}}, False, False),
        ({"job": {"GlideinName": "a"}}, False, False),
        (
            {"config": f'{HOLD}GPU_MONITOR_IDLE_EXEMPT = Owner == "user1"\n', "job": {"Owner": "user1"}},
            False,
            False,
        ),
        ({"config": f"{HOLD}GPU_MONITOR_IDLE_EXEMPT = false\n", "job": {"IsPilot": True}}, True, True),
        ({"config": f"GPU_MONITOR_IDLE_HOLD_AFTER = 3 * 3600\n{HOLD}"}, True, False),
    ],
)
def test_who_is_marked_and_who_is_held(evaluate, case, marked, held):
    values = evaluate(**case)
    assert [values[name] is True for name in ("GPUsIdleMarked", "PREEMPT", "WANT_HOLD")] == [
        marked,
        held,
        held,
    ]


def test_a_site_s_own_policy_stays(evaluate):
    site = 'PREEMPT = Big\nWANT_HOLD = Big\nWANT_HOLD_REASON = "too big"\n'
    site += "WANT_SUSPEND = true\nMAXJOBRETIREMENTTIME = 60\n"
    fields = "PREEMPT", "WANT_HOLD", "WANT_SUSPEND", "MAXJOBRETIREMENTTIME", "WANT_HOLD_REASON"
    busy, idle = (
        evaluate(site + HOLD, idle=None, job={"Big": True}),
        evaluate(site + HOLD, job={"Big": False}),
    )
    assert [busy[name] for name in fields] == [True, True, True, 60, "too big"]
    assert [idle[name] for name in fields[:-1]] == [True, True, False, -1]
    assert "for 133 minutes." in idle["WANT_HOLD_REASON"] and "report job 7.0" in idle["WANT_HOLD_REASON"]


def test_both_drop_ins_mark_alike():
    assert MARK.partition("\n\n")[2] in HOLD
