"""The idle policy's expressions, as HTCondor's own configuration reader expands them."""

import time

import classad2
import htcondor2
import pytest

from condor_gpu_monitor.common.idle_policy import DEFAULT_EXEMPT, INTERACTIVE, MOSTLY_IDLE, PARTLY_IDLE
from tests.support.cache import CHECKOUT

MARK, HOLD = ((CHECKOUT / f"config.d/optional-idle-{name}.conf").read_text() for name in ("mark", "hold"))
KNOBS = "PREEMPT WANT_HOLD WANT_HOLD_REASON WANT_SUSPEND MAXJOBRETIREMENTTIME STARTER_UPDATE_INTERVAL "
TOUCHED = {"idle": 60, "detail": {"MostlyIdleSince": 8000}}
ONE_IDLE = {"idle": None, "detail": {"PartlyIdleSince": 8000}}
SPARE_A = 'GPU_MONITOR_IDLE_EXEMPT = $(GPU_IDLE_DEFAULT_EXEMPT) =?= true || TARGET.Owner == "a"\n'
SHORT = f"{HOLD}GPU_MONITOR_IDLE_MARK_AFTER = 10\nGPU_MONITOR_IDLE_HOLD_AFTER = 30\n"


def asking(rule, seconds=7200):
    return f"{HOLD}{rule.hold_knob} = {seconds}\n"


@pytest.fixture
def evaluate(command, monkeypatch):
    def evaluated(config=HOLD, idle=8000, age=5, detail=(), slot=(), job=()):
        monkeypatch.setenv("CONDOR_CONFIG", str(command.folder / command.file(config, "condor_config")))
        htcondor2.reload_config()
        now = int(time.time())
        figures = {"IdleSince": idle and now - age - idle, "Updated": now - age, "RecentlyBusy": False}
        figures.update(
            {name: now - age - it if name.endswith("Since") else it for name, it in dict(detail).items()}
        )
        figures["Devices"] = [{}] * 2
        state = {"Activity": "Busy", "GPUsHealth": "ok", "MyCurrentTime": now, "GPUsDetailUsage": figures}
        names = (KNOBS + htcondor2.param["STARTD_ATTRS"]).split()
        knobs = {name: classad2.ExprTree(htcondor2.param.get(name) or "undefined") for name in names}
        machine = classad2.ClassAd({**state, **knobs, **dict(slot)})
        # The job's own ad has an earlier run's figures, which must not count.
        request = classad2.ClassAd(
            {"ClusterId": 7, "ProcId": 0, "RequestGPUs": 2, "GPUsDetailUsage": figures, **dict(job)}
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
        ({"job": {"InteractiveJob": True}}, True, False),
        ({"job": {"InteractiveJob": True}, "idle": 3500}, False, False),
        ({"job": {"InteractiveJob": True}, "config": asking(INTERACTIVE)}, True, True),
        ({"job": {"InteractiveJob": True, "IsPilot": True}, "config": asking(INTERACTIVE)}, False, False),
        (
            {"job": {"InteractiveJob": True}, "config": asking(MOSTLY_IDLE), "detail": TOUCHED["detail"]},
            True,
            False,
        ),
        ({"job": {"InteractiveJob": True}, "config": f"{HOLD}GPU_MONITOR_IDLE_EXEMPT = false\n"}, True, True),
        (
            {"job": {"InteractiveJob": True, "Owner": "a"}, "config": asking(INTERACTIVE) + SPARE_A},
            False,
            False,
        ),
        (
            {"job": {"InteractiveJob": True, "Owner": "b"}, "config": asking(INTERACTIVE) + SPARE_A},
            True,
            True,
        ),
        ({"job": {"InteractiveJob": True, "Owner": "b"}, "config": HOLD + SPARE_A}, True, False),
        ({"slot": {"GPUsReasonUsage": "partial"}, "detail": {"IdleMeasured": True}}, True, True),
        (TOUCHED, True, False),
        ({**TOUCHED, "config": asking(PARTLY_IDLE)}, True, False),
        ({**TOUCHED, "config": asking(MOSTLY_IDLE)}, True, True),
        ({**TOUCHED, "config": asking(MOSTLY_IDLE, 9000)}, True, False),
        ({**TOUCHED, "config": asking(MOSTLY_IDLE), "job": {"IsPilot": True}}, False, False),
        ({**TOUCHED, "config": asking(MOSTLY_IDLE), "slot": {"GPUsReasonUsage": "mps"}}, False, False),
        ({**TOUCHED, "config": f"{asking(MOSTLY_IDLE)}{MOSTLY_IDLE.mark_knob} = undefined\n"}, False, False),
        (
            {
                "idle": None,
                "config": asking(MOSTLY_IDLE),
                "detail": {"MostlyIdleSince": 8000, "RecentlyBusy": True},
            },
            True,
            False,
        ),
        (ONE_IDLE, True, False),
        ({**ONE_IDLE, "config": asking(PARTLY_IDLE)}, True, True),
        ({**ONE_IDLE, "config": asking(PARTLY_IDLE), "job": {"RequestGPUs": 1}}, True, False),
        ({"config": SHORT, "idle": 40}, True, True),
        ({"config": SHORT, "idle": 40, "job": {"GPUsDetailUsage": None}}, True, False),
        ({"config": SHORT, "idle": 700, "job": {"GPUsDetailUsage": None}}, True, True),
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


def test_the_replay_exempts_the_same_jobs(evaluate):
    evaluate()
    assert htcondor2.param["GPU_IDLE_DEFAULT_EXEMPT"].split() == DEFAULT_EXEMPT.split()


def test_a_hold_names_its_rule_and_is_announced(evaluate):
    values = evaluate(asking(PARTLY_IDLE), idle=1900, detail={"PartlyIdleSince": 8000})
    assert values["WANT_HOLD_REASON"].startswith(
        "At least one of the job's GPUs was idle (under 5% busy on average) for 133 min"
    )
    assert (values["GPUsIdleRule"], values["GPUsIdleHoldTime"]) == (
        "idle",
        pytest.approx(time.time() - 805, abs=3),
    )
    assert evaluate(**TOUCHED)["GPUsIdleHoldTime"] is classad2.Value.Undefined


@pytest.mark.parametrize(
    ("config", "seconds"),
    [
        (HOLD, 300),
        (SHORT, 7),
        (f"STARTER_UPDATE_INTERVAL = 900\n{HOLD}", 900),
        (f"STARTER_UPDATE_INTERVAL = 3\n{SHORT}", 3),
    ],
    ids=str.split("default short long-interval short-interval"),
)
def test_only_a_short_limit_changes_how_often_starters_report(evaluate, config, seconds):
    assert evaluate(config)["STARTER_UPDATE_INTERVAL"] == seconds
