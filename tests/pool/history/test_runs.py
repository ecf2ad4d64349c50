"""How runs ended and how long they held their GPUs, from ads like those of HTCondor 23.9 and 25."""

import pytest
from pytest import approx

from condor_gpu_monitor.common.attributes.reading import Gpu
from condor_gpu_monitor.common.attributes.timeline import encode
from condor_gpu_monitor.common.model import RunSteps
from condor_gpu_monitor.pool.ads.queries import Pool
from condor_gpu_monitor.pool.history.coverage import Period
from condor_gpu_monitor.pool.history.reader import JobHistory
from condor_gpu_monitor.pool.history.run import part_of_device
from tests.pool.reports.ads import A100, HOUR, MARCH, T4, job, restarted, stock

END = MARCH + HOUR
# The signal is the one with which the starter stopped the job.
VACATED = {"LastVacateTime": END, "ExitCode": None, "ExitBySignal": True, "ExitSignal": 15}


@pytest.fixture
def runs(command):
    def read(*ads):
        history = JobHistory([command.file(list(ads))], Pool(None), Period())
        return [run for of_job in history.converted_jobs(list) for run in of_job]

    return read


def status(now, before, later=0):
    """The job went from the status `before` to `now`, `later` hours after its run."""
    dates = {
        "EnteredCurrentStatus": END + later * HOUR,
        "ServerTime": END + 99 * HOUR,
        "CompletionDate": None,
    }
    return {"JobStatus": now, "LastJobStatus": before, **dates}


def epoch(**attributes):
    return {
        name: value for name, value in {**restarted(job(1))[1][0], **attributes}.items() if value is not None
    }


ENDINGS = {
    "exit 0": (job(1), ("completed", 0, None, HOUR)),
    "exit 1": (job(1, ExitCode=1), ("failed", 1, None, HOUR)),
    "its own code for success": (job(1, ExitCode=7, JobSuccessExitCode=7), ("completed", 7, None, HOUR)),
    "a crash": (job(1, ExitBySignal=True, ExitSignal=11, ExitCode=85), ("failed", None, 11, HOUR)),
    "an earlier run's signal": (job(1, ExitBySignal=False, ExitSignal=15), ("completed", 0, None, HOUR)),
    "evicted": (job(1, **status(1, 2), **VACATED), ("evicted", None, None, 0)),
    "evicted after a checkpoint": (
        job(1, **status(1, 2), **VACATED, CommittedTime=1200),
        ("evicted", None, None, 1200),
    ),
    "evicted, then held as it waited": (
        job(1, **status(5, 1, 2), **VACATED, VacateReasonCode=1011, HoldReasonCode=1),
        ("evicted", None, None, 0),
    ),
    "evicted, then removed": (job(1, **status(3, 1, 2), **VACATED), ("evicted", None, None, 0)),
    "held": (job(1, **status(5, 2), **VACATED, VacateReasonCode=0), ("held", None, None, 0)),
    "held by its policy, then removed": (
        job(1, **status(3, 5, 2), **VACATED, VacateReasonCode=1009, LastHoldReasonCode=3),
        ("held", None, None, 0),
    ),
    "held for its exit code": (
        job(1, **status(5, 2), ExitCode=2, HoldReasonCode=3, NumJobCompletions=1),
        ("failed", 2, None, 0),
    ),
    "waits for a retry": (job(1, **status(1, 2), ExitCode=3), ("failed", 3, None, 0)),
    "removed": (job(1, **status(3, 2), **VACATED), ("removed", None, None, 0)),
    "running": (job(1, JobStatus=2, ServerTime=END, ExitCode=3), ("running", None, None, 0)),
    "epoch: exit 1": (epoch(ExitCode=1), ("failed", 1, None, HOUR)),
    "epoch: preempted": (epoch(**VACATED, VacateReasonCode=1011), ("evicted", None, None, 0)),
    "epoch: held": (epoch(**VACATED, VacateReasonCode=1), ("held", None, None, 0)),
    "epoch: removed": (epoch(**VACATED, VacateReasonCode=1023), ("removed", None, None, 0)),
    "epoch of 23.9: held or removed": (epoch(**VACATED, VacateReasonCode=0), (None, None, None, 0)),
}


@pytest.mark.parametrize("case", ENDINGS)
def test_outcome_and_committed_time(runs, case):
    ad, expected = ENDINGS[case]
    [run] = runs(ad)
    assert (run.outcome, run.exit_code, run.exit_signal, run.committed, run.seconds) == (*expected, HOUR)


@pytest.mark.parametrize("with_epochs", [True, False])
@pytest.mark.parametrize(
    "first, counts, expected",
    [
        ({**VACATED, "VacateReasonCode": 1005, "CommittedTime": 600}, {}, ("evicted", 600)),
        ({**VACATED, "VacateReasonCode": 0}, {"NumHolds": 1}, ("held", 0)),
        ({"ExitCode": 3, "NumJobCompletions": 1}, {"NumJobCompletions": 2}, ("failed", 0)),
    ],
)
def test_an_earlier_run_s_outcome(runs, first, counts, expected, with_epochs):
    last = job(1, at=2, **{"NumJobCompletions": 1, "CommittedTime": HOUR + expected[1], **counts})
    found = runs(restarted(job(1), last)[0], *[epoch(**first)] * with_epochs)
    assert [(run.outcome, run.committed) for run in found] == [expected, ("completed", HOUR)]


@pytest.mark.parametrize("ending", [status(3, 2), status(5, 2), status(3, 5, 9), status(1, 5, 9)])
def test_a_run_that_outlives_its_schedd_and_is_then_stopped_includes_the_downtime(runs, ending):
    booked = {"NumShadowStarts": 2, "RemoteWallClockTime": 2700.0, "LastRemoteWallClockTime": 700.0}
    [run] = runs(job(1, **ending, **VACATED, **booked, NumJobReconnects=1, NumJobStarts=0))
    assert run.seconds == HOUR
    [lost] = runs(job(1, **ending, **VACATED, **booked))
    assert lost.seconds == 2700


def unstarted(seconds, **attributes):
    figures = dict.fromkeys(["AssignedGPUs", "GPUsMemoryUsage"])
    return stock(1, None, **{"hours": seconds / HOUR, **figures, "NumJobStarts": 0, **attributes})


@pytest.mark.parametrize("ending", [status(1, 2), status(5, 1), status(3, 5)])
@pytest.mark.parametrize("wall", [0.0, 43.0])
def test_refused_claims_are_no_runs(runs, ending, wall):
    last, epochs = restarted(*(unstarted(11, at=n / 60) for n in range(4)))
    last = {**last, **ending, "CompletionDate": 0, "RemoteWallClockTime": wall}
    assert runs(last) == runs(last, *epochs) == []


def test_refusals_before_and_after_a_run_are_not_part_of_it(runs):
    ran = {"NumJobStarts": 1, "JobCurrentStartExecutingDate": END, "QDate": MARCH}
    refused = unstarted(20, at=3, VacateReasonCode=1027, **ran)
    _, epochs = restarted(unstarted(20, QDate=MARCH), job(1, at=1, **ran), refused)
    assert [(run.seconds, run.wait) for run in runs(*epochs)] == [(HOUR, HOUR)]


@pytest.mark.parametrize("sign", [{"TransferInStarted": MARCH}, {"HoldReasonCode": 13}])
def test_a_failed_input_transfer_held_its_gpu(runs, sign):
    assert [
        (run.outcome, run.seconds) for run in runs(unstarted(HOUR, **status(5, 2), **sign, ExitCode=None))
    ] == [("held", HOUR)]


def test_a_job_that_was_held_at_once_does_not_gain_time_in_the_queue(runs):
    assert runs(job(1, at=1, hours=0, **status(5, 2))) == []


def test_the_wait_counts_from_late_materialization(runs):
    assert runs(job(1, QDate=MARCH - 8 * HOUR, JobMaterializeDate=MARCH - 60))[0].wait == 60


def test_user_pool_and_request(runs):
    [run] = runs(
        job(1, gpus=[0.5] * 4, RequestGPUs=1, User="user1@example.org", LastRemotePool="cm.example.net")
    )
    assert (run.user, run.remote_pool, run.requested, run.gpus) == (
        "user1@example.org",
        "cm.example.net",
        1,
        4,
    )
    at_home = job(1, JobStatus=2, ServerTime=END, RemoteHost="slot1@node1", LastRemotePool="cm.example.net")
    assert runs(at_home)[0].remote_pool is None


def test_an_earlier_run_s_model(runs):
    models = {"MachineAttrGPUs_DeviceName0": T4, "MachineAttrGPUs_DeviceName1": A100}
    history, _ = restarted(job(1), stock(1, 0.5, at=2, **models))
    assert [run.devices[0].model for run in runs(history)] == [A100, T4]


@pytest.mark.parametrize(
    "model, profile, share, part",
    [
        (T4, None, 0.25, 0.25),
        (A100, "3g.40gb", 0.4286, 1),
        (A100, "1g.10gb", 0.0714, 0.5),
        ("NVIDIA A30", "1g.6gb", 0.25, 1),
        ("NVIDIA A30", "1g.6gb", 0.125, 0.5),
        (None, "1g.6gb", 0.125, 0.5),
    ],
)
def test_part_of_device(model, profile, share, part):
    assert part_of_device(Gpu(model=model, profile=profile, share=share)) == part


def test_a_run_s_timeline_counts_only_if_it_agrees_with_the_figures(runs):
    timeline = encode(RunSteps(MARCH, HOUR, 1800, 1, [1.0, 0.0], [1800] * 2, [9] * 2), 0)
    [sound], [other] = (runs(job(1, gpus=[use], GPUsTimelineUsage=timeline)) for use in (0.5, 0.9))
    assert [(step.seconds, step.average) for step in sound.steps()] == [approx((1800, 1)), approx((1800, 0))]
    assert other.timeline and other.steps() is None
