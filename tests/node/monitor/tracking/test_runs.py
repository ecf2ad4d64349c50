"""From a starter to its run."""

import pytest

from condor_gpu_monitor.common.host import signals
from condor_gpu_monitor.node.monitor.tracking import docker
from condor_gpu_monitor.node.monitor.tracking.run_state import RunState
from condor_gpu_monitor.node.startd.config import NodeConfig


def state_of(node, job):
    return node.jobs.tracker.starters[job.starter].state


def test_a_run_goes_through_its_states_and_is_recorded(node):
    job = node.start_starter()
    node.advance(1)
    assert state_of(node, job) is RunState.AWAITING_JOB
    node.start_process(job, 0.5, 1000)
    node.advance(4)
    assert state_of(node, job) is RunState.RUNNING
    node.end_process(job)
    node.advance(0.1)
    # The monitor may be killed before the starter ends, so the store has it already.
    assert state_of(node, job) is RunState.EXITED and len(node.records) == 1
    node.kill(job.starter)
    node.advance(3)
    assert node.records[-1].state is RunState.RECORDED and not node.jobs.starters
    assert not node.ledger.holders(*node.inventory.states) and list(node.output.ads) == [""]


def test_polls_find_starters_again_once_a_signal_has_failed_to_come(node):
    def seconds_to_find(name, signalled):
        node.advance(30)
        job, began = node.start_starter(name), node.loop.now
        if signalled:
            node.loop.signal(signals.NEW_FILE)
        while job.starter not in node.jobs.tracker.starters:
            node.advance(0.1)
        waited = node.loop.now - began
        node.kill(job.starter)
        return waited

    assert seconds_to_find("slot1_1", signalled=True) < 0.2
    assert seconds_to_find("slot1_2", signalled=False) < 8
    assert seconds_to_find("slot1_3", signalled=False) < 0.7


def test_jobs_without_a_gpu_cost_no_query_and_get_no_file(node):
    before = node.queries
    jobs = [node.start_starter(f"slot1_{number}", gpus=0) for number in range(1, 129)]
    node.advance(60)
    assert node.queries == before and not node.jobs.starters
    assert not any(job.file.exists() for job in jobs)
    node.advance(600)
    assert node.queries == before + 1


def test_where_the_log_is_silent_the_startd_is_asked(node):
    before, job = node.queries, node.start_starter(gpus=0, logged=False)
    node.advance(5)
    assert node.queries == before + 1 and not node.jobs.starters and not job.file.exists()


def test_a_starter_that_is_seen_during_its_exec_costs_no_query(node):
    before, job = node.queries, node.start_starter(gpus=0)
    arguments = node.arguments.pop(job.starter)
    node.jobs.tracker.scan()
    node.arguments[job.starter] = arguments
    node.advance(5)
    assert node.queries == before and not node.jobs.starters


def test_a_wrong_line_in_the_log_hides_no_job_for_long(node):
    job = node.start_job(logged=0)
    node.collector_update(job)
    node.advance(310)
    figures = node.end(job)
    assert (figures["GPUsMemoryUsage"], figures["GPUsReasonUsage"]) == (1000, "partial")


def test_transfers_and_hooks_are_not_the_job(node):
    node.jobs.tracker._helpers.add("/usr/bin/hook")
    job = node.start_starter()
    children = [
        node.spawn(job.starter, "/usr/bin/hook"),
        node.spawn(job.starter, "curl", leads_session=False),
    ]
    node.advance(10)
    for child in children:
        node.kill(child)
    node.start_process(job, 0.8, 500)
    node.advance(2)
    figures = node.end(job)
    assert figures["GPUsDetailUsage"]["Seconds"] == pytest.approx(2, abs=0.05)
    assert figures["GPUsAverageUsage"] == pytest.approx(0.8, abs=0.01)


def test_dockers_create_client_is_not_the_job_whatever_its_name(node):
    job = node.start_starter()
    job.ad["jobpid"] = node.spawn(job.starter, "/opt/real", "create", f"--name=HTCJob1_0_s_PID{job.starter}")
    node.advance(5)
    node.arguments[job.ad["jobpid"]] = []  # as it ends
    node.advance(1)
    assert state_of(node, job) is RunState.AWAITING_JOB and job.figures()["GPUsAverageUsage"] is None


@pytest.mark.parametrize(
    ("command", "is_errand"),
    [
        ("sudo /usr/bin/docker pull debian", True),
        ("podman rm -f HTCJob1_0_slot1_PID7", True),
        ("podman start -a HTCJob1_0_slot1_PID7", False),
        ("git pull origin", False),
        ("train create HTCJob1_0_slot1_PID8", False),
    ],
)
def test_dockers_errands_are_known_by_their_arguments(command, is_errand):
    assert docker.is_errand(command.split(), 7) == is_errand


def test_a_checkpointing_job_is_one_run_and_is_not_final_once_it_goes_on(node):
    job = node.start_job(0.2, 7000, wantftoncheckpoint=True)
    node.advance(5)
    node.end_process(job)
    node.advance(3)
    assert state_of(node, job) is RunState.BETWEEN_CHECKPOINTS and job.figures()["GPUsDetailUsage"]["Final"]
    node.collector_update(job)
    assert job.figures()["GPUsReasonUsage"] == "stops-early"
    node.start_process(job, 0.8, 100)
    node.advance(0.6)
    assert job.figures()["GPUsReasonUsage"] == "stops-early"
    node.advance(4.4)
    figures = node.end(job)
    assert (figures["GPUsAverageUsage"], figures["GPUsMemoryUsage"]) == (pytest.approx(0.5, abs=0.02), 7000)


def checkpointing_job(node):
    node.config.knobs["STARTER_LOG"] = str(node.folder / "StarterLog")
    job = node.start_job(0.0, 7000, wantftoncheckpoint=True, successcheckpointexitcode=85)
    node.advance(5)
    return job


def exit_with(node, job, code, before=""):
    node.end_process(job)
    with (node.folder / "StarterLog.slot1_1").open("a") as log:
        for line in filter(None, (before, f"Process exited, pid={job.pid}, status={code}")):
            log.write(f"12/26/26 21:29:47 (pid:{job.starter}) {line}\n")


@pytest.mark.parametrize(
    ("code", "before", "final"), [(85, "", False), (0, "", True), (85, "ShutdownGraceful all jobs.", True)]
)
def test_figures_are_not_final_at_a_checkpoint(node, code, before, final):
    job = checkpointing_job(node)
    exit_with(node, job, code, before)
    node.advance(0.1)
    figures = job.figures()
    assert (figures["GPUsDetailUsage"]["Final"], figures["GPUsReasonUsage"]) == (
        final,
        None if final else "stops-early",
    )
    node.advance(40)
    assert final or "IdleSince" not in node.slot_ad()["GPUsDetailUsage"]


@pytest.mark.parametrize(("ran_again", "reason"), [(False, None), (True, "partial")])
def test_a_checkpointing_job_whose_last_process_no_monitor_saw(node, ran_again, reason):
    job = checkpointing_job(node)
    exit_with(node, job, 85 * ran_again)
    node.advance(1)
    state = node.kill_monitor()
    if ran_again:
        node.start_process(job, 0.9, 100)
    node.advance(20)
    if ran_again:
        exit_with(node, job, 0)
    node.start_monitor(state)
    node.advance(1)
    assert (job.figures()["GPUsDetailUsage"]["Final"], job.figures()["GPUsReasonUsage"]) == (True, reason)


def test_a_job_keeps_its_gpu_when_a_reconfig_blanks_its_backfill_slot(node):
    job = node.start_starter(backfillslot=True)
    node.advance(1)
    job.ad["assignedgpus"] = ""
    node.start_process(job, 0.5, 1000)
    node.advance(5)
    assert node.end(job)["GPUsAverageUsage"] == pytest.approx(0.5, abs=0.02)


@pytest.mark.parametrize(("by_htcondor", "average"), [(True, 1.0), (False, 14 / 24)])
def test_only_htcondors_suspension_is_left_out(node, by_htcondor, average):
    job = node.start_job(busy=1.0)
    node.advance(7)
    node.halted, node.busy = {job.pid}, 0.0
    if by_htcondor:
        job.ad.update(
            activity="Suspended", enteredcurrentactivity=int(node.loop.now + node.loop.clock.wall_offset)
        )
    node.advance(10)
    assert (state_of(node, job) is RunState.SUSPENDED) == by_htcondor
    node.halted, node.busy = set(), 1.0
    node.advance(7)
    figures = node.end(job)
    assert (figures["GPUsAverageUsage"], figures["GPUsReasonUsage"]) == (
        pytest.approx(average, abs=0.02),
        None,
    )
    assert figures["GPUsDetailUsage"].get("Suspended", 0) == pytest.approx(10 * by_htcondor, abs=0.7)


def test_a_suspension_is_noticed_though_a_kernel_runs_on(node):
    job = node.start_job(busy=1.0)
    node.advance(7)
    node.halted = {job.pid}
    job.ad.update(
        activity="Suspended", enteredcurrentactivity=int(node.loop.now + node.loop.clock.wall_offset)
    )
    node.advance(10)
    node.halted = set()
    node.advance(3)
    assert node.end(job)["GPUsDetailUsage"]["Suspended"] == pytest.approx(10, abs=1)


@pytest.mark.parametrize(
    ("installed_after", "memory", "reason"), [(30, None, "start-unseen"), (-30, 1000, "partial")]
)
def test_a_job_whose_starter_is_older_than_our_drop_in_gets_no_figures(
    node, monkeypatch, installed_after, memory, reason
):
    node.kill_monitor()
    installed = node.loop.now + node.loop.clock.wall_offset + installed_after
    monkeypatch.setattr(NodeConfig, "installed_at", lambda config: installed)
    job = node.start_job()
    node.collector_update(job)
    node.advance(40)
    node._samples.clear()
    node.start_monitor()
    node.advance(10)
    figures = node.end(job)
    assert (figures["GPUsMemoryUsage"], figures["GPUsReasonUsage"]) == (memory, reason)


def test_a_job_that_is_in_its_input_transfer_at_the_install_gets_none_either(node, monkeypatch):
    node.kill_monitor()
    job = node.start_starter()
    node.advance(5)
    installed = node.loop.now + node.loop.clock.wall_offset
    monkeypatch.setattr(NodeConfig, "installed_at", lambda config: installed)
    node.start_monitor()
    node.advance(5)
    node.start_process(job, 0.5, 1000)
    node.advance(5)
    assert node.end(job)["GPUsAverageUsage"] is None


@pytest.mark.parametrize("unseen", ["its end", "all of it"])
def test_a_suspension_that_is_not_seen_whole_gives_a_reason(node, monkeypatch, unseen):
    job = node.start_job(busy=1.0)
    node.advance(7)
    node.halted, node.busy = {job.pid}, 0.0
    job.ad.update(
        activity="Suspended", enteredcurrentactivity=int(node.loop.now + node.loop.clock.wall_offset)
    )
    if unseen == "all of it":
        monkeypatch.setattr(node.startd, "_not_before", node.loop.now + 30)
    node.advance(10)
    state = node.kill_monitor() if unseen == "its end" else None
    node.halted, node.busy = set(), 1.0
    node.advance(10)
    if state:
        node.start_monitor(state)
    node.advance(5)
    assert node.end(job)["GPUsReasonUsage"] == "partial"


def test_a_slot_with_a_bare_count_of_gpus_gives_a_reason(node):
    job = node.start_starter()
    del job.ad["assignedgpus"]
    node.advance(1)
    node.start_process(job, 0.5, 1000)
    node.advance(5)
    figures = node.end(job)
    assert (figures["GPUsAverageUsage"], figures["GPUsReasonUsage"]) == (None, "unknown-device")
