"""`report job --watch`, on a queue, a collector and startds whose answers the test gives."""

import io
import json
import time

import pytest
from rich.cells import cell_len
from rich.console import Console

from condor_gpu_monitor.cli.pool import report_job_watch
from condor_gpu_monitor.cli.pool.report_job_watch import Frame
from condor_gpu_monitor.pool.ads.parallel import Failure
from condor_gpu_monitor.pool.ads.queries import Pool
from condor_gpu_monitor.pool.history import reader, schedds
from condor_gpu_monitor.pool.reports.job import watch
from condor_gpu_monitor.pool.reports.job.selection import Wanted
from tests.pool.reports.ads import HOUR, MARCH, gpu, job

NOW = MARCH + HOUR
HOSTILE = "[red]a[/b]\x1b]0;title\x07\n:smile:"


def lower(ad):
    return {name.lower(): value for name, value in ad.items()}


def running(cluster, age=900, average=0.5, idle_since=None, node=None, **more):
    detail = {"Seconds": HOUR - age, "Updated": NOW - age, "Final": False, "IdleSince": idle_since}
    state = {"JobStatus": 2, "ServerTime": NOW, "RemoteWallClockTime": 0.0, "CompletionDate": 0}
    host = {"RemoteHost": f"slot1_{cluster}@node{node or cluster}", "GPUsReasonUsage": "stops-early"}
    return lower(job(cluster, gpus=[average], detail=detail, **{**state, **host, **more}))


def slot(cluster, age, now=0.9, made=NOW, device=None, more=(), **options):
    ad = running(cluster, age, **options)
    figures = {name: ad[name] for name in ad if name.endswith("usage") and name != "gpusreasonusage"}
    figures["gpusdetailusage"]["Devices"][0].update(device or {})
    return {
        **figures,
        **{"name": ad["remotehost"], "myaddress": ad["remotehost"].partition("@")[2], "mycurrenttime": made},
        **{"state": "Claimed", "activity": "Busy", "globaljobid": ad["globaljobid"]},
        **{"assignedgpus": "GPU-00000000", "gpusstatus": [gpu(None, Utilization=now, Memory=1234.0)]},
        **dict(more),
    }


class Daemons:
    def __init__(self):
        self.queue, self.collector, self.startds, self.asked, self.collector_queries = [], [], [], [], 0

    def collector_slots(self, constraint):
        self.collector_queries += 1
        return self.collector

    def ask_startds(self, addresses):
        self.asked.append(list(addresses))
        return [(it, [ad for ad in self.startds if ad["myaddress"] == it]) for it in addresses]


@pytest.fixture
def daemons(monkeypatch):
    daemons = Daemons()
    monkeypatch.setattr(Pool, "schedds", lambda pool: ([{"name": "ap1"}], []))
    monkeypatch.setattr(Pool, "collector_slots", daemons.collector_slots)
    monkeypatch.setattr(Pool, "ask_startds", daemons.ask_startds)
    monkeypatch.setattr(schedds, "ask_each", lambda questions, timeout: [("ap1", daemons.queue)])
    return daemons


def watching(word=None):
    return watch.Watch(Pool(None), word and Wanted.named(word), "user1")


def seen(poll, *fields):
    return {row["JobId"]: tuple(row[field] for field in fields) for row in poll.running}


def test_each_job_has_its_freshest_figures_and_their_age(daemons):
    daemons.queue = [running(1), running(2), running(3), running(4, age=30), running(5)]
    new = {name: value for name, value in slot(5, 0).items() if not name.endswith("usage")}
    daemons.collector = [slot(n, 200, 0.7, NOW - 195, average=0.6) for n in (1, 2, 4)]
    daemons.collector += [{**new, "gpusreasonusage": "not-measured", "mycurrenttime": MARCH}]
    daemons.startds = [slot(1, 5, average=0.8, RecentGPUsUsage=0.85)]
    poll = watching().poll(NOW)
    assert poll.running[0]["RecentUtilization"] == 0.85
    assert seen(poll, "Source", "Age", "Utilization", "UtilizationNow", "MemoryNow", "Reason") == {
        "1.0": ("startd", 5, 0.8, 0.9, 1234, None),
        "2.0": ("collector", 200, 0.6, 0.7, 1234, None),
        "3.0": ("queue", 900, 0.5, None, None, None),
        "4.0": ("queue", 30, 0.5, None, None, None),
        "5.0": ("queue", 900, 0.5, None, None, None),
    }
    assert "3 startd(s) may not be read" in poll.notes[0]


@pytest.mark.parametrize(
    "doubt",
    [
        {"device": {"Share": 0.5}},
        {"more": {"gpusreasonusage": "shared"}},
        {"more": {"gpusstatus": [gpu(None, Health="lost", Utilization=0.0)]}},
        {"more": {"gpusmonitorupdated": MARCH}},
    ],
)
def test_a_reading_that_may_not_be_the_job_s_own_is_not_shown(daemons, doubt):
    daemons.queue, daemons.collector = [running(1)], [slot(1, 5, **doubt)]
    daemons.startds = daemons.collector
    assert seen(watching().poll(NOW), "Source", "UtilizationNow", "MemoryNow") == {
        "1.0": ("startd", None, None)
    }


def test_a_new_job_is_not_shown_the_reading_of_the_job_before_it(daemons):
    daemons.queue = [running(1, age=HOUR - 3)]
    daemons.collector = daemons.startds = [
        slot(1, HOUR - 3, 0.95, MARCH + 4, more={"gpusmonitorupdated": MARCH + 1})
    ]
    assert seen(watching().poll(NOW), "Source", "UtilizationNow", "MemoryNow") == {
        "1.0": ("startd", None, None)
    }


def test_an_earlier_run_s_figures_are_not_shown(daemons):
    daemons.queue = [running(1, JobCurrentStartDate=NOW - 10, NumShadowStarts=2, RecentGPUsUsage=0.5)]
    daemons.collector = [slot(1, 200)]
    assert seen(watching().poll(NOW), "Utilization", "RecentUtilization", "Memory") == {"1.0": (None,) * 3}


def test_a_large_sweep_s_startds_take_turns_and_a_silent_one_rests(daemons):
    daemons.queue = [running(n, node=n // 2 + 1) for n in range(2, 82)]
    daemons.collector = [slot(n, 200, node=n // 2 + 1) for n in range(2, 82)]
    daemons.startds = [ad for ad in daemons.collector if ad["myaddress"] != "node10"]
    jobs = watching()
    for second in range(0, 90, 10):
        jobs.poll(NOW + second)
    assert set(map(len, daemons.asked)) == {16} and len(set(sum(daemons.asked[:3], []))) == 40
    assert sum("node10" in asked for asked in daemons.asked) == 1 and daemons.collector_queries == 3


def test_it_outlasts_a_silent_schedd_and_the_pauses_of_a_dag(daemons):
    manager = lower(job(1, gpus=[], JobStatus=2, JobUniverse=7, Cmd="condor_dagman", JobBatchId="1.0"))
    node = running(2, DAGManJobId=1, JobBatchId="1.0")
    for jobs in watching("1"), watching():
        polls = []
        for daemons.queue in [manager, node], Failure("it is down"), [manager], []:
            polls.append(jobs.poll(NOW))
        assert [(len(it.running), it.ended, it.is_last) for it in polls] == [
            (1, 0, False),
            (1, 0, False),
            (0, 1, False),
            (0, 1, True),
        ]
        assert "the schedd ap1 did not answer: it is down" in polls[1].notes


def test_a_pipe_gets_plain_text_until_the_job_is_held(daemons, command, monkeypatch):
    marks = {"gpusidlemarked": True, "gpusidleholdtime": NOW + 600}
    daemons.queue = [running(1, JobBatchName=HOSTILE)]
    daemons.collector = daemons.startds = [slot(1, 5, 0.0, idle_since=NOW - 2000, more=marks)]
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setattr(time, "time", lambda: NOW)
    monkeypatch.setattr(time, "sleep", lambda _: daemons.queue[0].update(jobstatus=5, holdreason=HOSTILE))
    assert command("report", "job", "--json").json[0]["HoldTime"] == NOW + 600
    code, out, _ = command("report", "job", "1", "--watch")
    first, last = out.strip().split("\n\n")
    assert "HOLD in 10m" in first and "will be held at 2026-03-01 01:10 UTC" in first
    assert "Job 1.0 is held: [red]a[/b]\\x1b" in last and code == 0 and "\x1b" not in out
    assert json.loads(command("report", "job", "--watch", "--json").out)["Held"] == {"1.0": HOSTILE}


@pytest.mark.parametrize("width", [40, 60, 80, 200])
def test_a_frame_fits_its_terminal_and_obeys_no_job(daemons, width):
    daemons.queue = [running(n, JobBatchName=HOSTILE) for n in range(1, 50)]
    daemons.queue += [running(50, JobStatus=5, HoldReason=HOSTILE)]
    marks = {"gpusidlemarked": True, "gpusidleholdtime": NOW + 600}
    daemons.collector = daemons.startds = [slot(49, 5, 0.0, idle_since=MARCH, more=marks)]
    console = Console(file=io.StringIO(), width=width, height=24, color_system=None)
    console.print(Frame(watching().poll(NOW)))
    text = console.file.getvalue()
    assert len(text.splitlines()) < 24 and max(map(cell_len, text.splitlines())) <= width
    assert "HOLD in 10m" in text and "[red]a[/b]" in text and "\x1b" not in text and "…" not in text


def test_ctrl_c_ends_it_quietly(daemons, command, monkeypatch):
    def interrupt(seconds):
        raise KeyboardInterrupt

    daemons.queue = [running(1)]
    monkeypatch.setattr(report_job_watch.time, "sleep", interrupt)
    assert command("report", "job", "--watch")[::2] == (130, "")


def test_a_job_that_has_already_ended_gets_its_report(daemons, command, monkeypatch):
    monkeypatch.setattr(reader, "ask_each", lambda questions, timeout: [("ap1", [lower(job(7))])])
    code, out, err = command("report", "job", "7", "--watch")
    assert code == 0 and "completed" in out and "job 7.0 is not in the queue" in err


def test_what_can_t_be_watched(daemons, command):
    assert "job 7.0 is not in the queue of ap1" in command("report", "job", "7", "--watch", "--json").err
    assert "not files" in command.report("job 1 --watch", [job(1)]).err
    assert "from 2 s" in command("report", "job", "--watch", "--interval", "0.1").err
