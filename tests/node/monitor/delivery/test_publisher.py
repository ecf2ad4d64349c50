"""What a job's file and its slot hold, at any moment at which the starter may read."""

import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from condor_gpu_monitor.common.attributes.timeline_reading import decode
from condor_gpu_monitor.common.host import proc
from condor_gpu_monitor.node.monitor.delivery.states import StartdEvent
from condor_gpu_monitor.node.monitor.delivery.update_ad_writers import UpdateAdWriter
from tests.node.monitor.node import WATTS, Node
from tests.support.fake_loop import FakeLoop
from tests.support.known import tolerance


def test_an_earlier_runs_figures_are_cleared_before_the_job_starts(node):
    job = node.start_starter()
    node.advance(0.6)
    assert (job.figures()["GPUsAverageUsage"], job.figures()["GPUsReasonUsage"]) == (None, "not-measured")


def test_only_final_figures_have_no_reason(node):
    job = node.start_job(0.5, 1000)
    node.advance(30)
    assert (job.figures()["GPUsMemoryUsage"], job.figures()["GPUsReasonUsage"]) == (1000, "stops-early")
    figures = node.end(job)
    assert (figures["GPUsReasonUsage"], figures["GPUsDetailUsage"]["Final"]) == (None, True)
    assert figures["GPUsEnergyUsage"] == pytest.approx(30 * WATTS, rel=0.01)
    assert node.output.updates == []


def test_the_file_and_the_slot_have_the_timeline_unless_the_knob_is_off(node):
    job = node.start_job(0.5, 1000)
    node.advance(30)
    assert {step.average for step in decode(node.slot_ad()["GPUsTimelineUsage"]).steps} == {0.5}
    timeline = decode(node.end(job)["GPUsTimelineUsage"])
    assert (timeline.seconds, timeline.steps[-1].memory) == (pytest.approx(30, abs=0.1), 1000)

    node.config.knobs["GPU_MONITOR_TIMELINE"] = "false"
    node.start_monitor(node.kill_monitor())
    job = node.start_job(0.5, 1000)
    node.advance(30)
    figures = node.end(job)
    assert (figures["GPUsMemoryUsage"], figures["GPUsTimelineUsage"]) == (1000, None)


def test_the_slot_shows_no_reason_but_its_copy_in_the_jobs_file_does(node):
    job = node.start_job()
    node.advance(10)
    node.collector_update(job)
    assert (node.slot_ad()["GPUsReasonUsage"], job.figures()["GPUsReasonUsage"]) == (None, "stops-early")


def test_with_no_courier_the_slot_has_the_plain_reason(node):
    node.publisher._writer = UpdateAdWriter(node.loop.log)
    job = node.start_job()
    node.advance(10)
    assert not job.file.exists() and node.slot_ad()["GPUsReasonUsage"] == "stops-early"
    node.collector_update(job)
    figures = node.end(job)
    assert (figures["GPUsMemoryUsage"], figures["GPUsReasonUsage"]) == (1000, "stops-early")
    assert figures["GPUsDetailUsage"]["Final"] is False


def test_a_missing_file_is_made_only_once_the_job_has_ended(node):
    job = node.start_starter()
    node.start_process(job, 0.5, 1000)
    node.advance(10)
    assert not job.file.exists()
    figures = node.end(job)
    assert (figures["GPUsMemoryUsage"], figures["GPUsReasonUsage"]) == (1000, None)


@pytest.mark.parametrize(
    ("command", "is_left_alone"),
    [("tar czf out/x .", True), ("zip -r x .", True), ("/bin/tar -xzf in.tgz", False), ("gzip x", False)],
)
def test_a_job_that_archives_gets_no_append_until_it_exits(node, monkeypatch, command, is_left_alone):
    job = node.start_starter()
    node.advance(0.6)
    node.start_process(job, 0.5, 1000)
    node.advance(3)
    before, name = job.file.read_text(), command.split()[0].rpartition("/")[2]
    files = {"comm": f"{name}\n", "cmdline": command.replace(" ", "\0") + "\0"}
    files = {f"/proc/{job.pid}/{file}": text.encode() for file, text in files.items()}
    monkeypatch.setattr(proc, "read", files.get)
    node.advance(10)
    files.clear()
    node.advance(30)
    assert (job.file.read_text() == before) == is_left_alone
    figures = node.end(job)
    assert (figures["GPUsMemoryUsage"], figures["GPUsReasonUsage"]) == (1000, None)


def test_a_job_that_never_settles_is_written_to_seldom(node):
    job = node.start_job()
    for second in range(300):
        node.busy, node.memory = second.bit_length() % 2, 1000 + second
        node.advance(1)
    # The clearing, and then one each time that the run has doubled, from half a second to 300 s.
    assert job.file.read_text().count("GPUsMemoryUsage") <= 11
    assert len(node.output.times) <= 300 / 4.5 + 6
    assert node.end(job)["GPUsMemoryUsage"] == 1299


def test_a_parallel_jobs_ad_says_that_it_has_one_nodes_figures(node):
    job = node.start_job(jobuniverse=11)
    node.advance(5)
    assert node.slot_ad()["GPUsReasonUsage"] is None
    assert node.end(job)["GPUsReasonUsage"] == "one-node"


def test_at_a_shutdown_the_last_ad_does_not_expire_and_the_file_goes_on(node):
    job = node.start_job(0.2, 500)
    node.advance(5)
    assert "time() <" in node.output.ads["Run_slot1_1"][0]
    node.publisher.take(StartdEvent.SHUTDOWN_BEGAN)
    node.jobs.republish()
    node.publisher.take(StartdEvent.CRON_JOB_ENDED)
    node.memory = 8000
    node.advance(5)
    node.collector_update(job)
    assert "time() <" not in node.output.ads["Run_slot1_1"][0]
    assert (job.figures()["GPUsMemoryUsage"], job.figures()["GPUsReasonUsage"]) == (500, "shutdown")
    figures = node.end(job)
    assert (figures["GPUsMemoryUsage"], figures["GPUsReasonUsage"]) == (8000, None)


MISHAPS = ["none", "stall", "dead", "collector update", "clock back", "clock on", "file closed"]
steps = st.tuples(
    st.sampled_from([2.5, 3.4, 7.0]),
    st.sampled_from([0.0, 0.3, 1.0]),
    st.integers(1, 9),
    st.sampled_from(MISHAPS),
)


@settings(max_examples=40)
@given(st.lists(steps, min_size=1, max_size=4))
def test_whatever_happens_the_job_gets_right_figures_or_a_reason(schedule):
    """Each mishap lasts for its step, so the last one is still going on when the starter reads."""
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory() as folder:
        loop = FakeLoop(patch)
        node = Node(loop, patch, Path(folder))
        job, state = node.start_job(), None
        for seconds, node.busy, gibibytes, mishap in schedule:
            node.memory = 1024 * gibibytes
            if not node.jobs:
                node.start_monitor(state)
            vars(node.writer).pop("append", None)
            if mishap == "dead":
                state = node.kill_monitor()
            elif mishap == "file closed":
                node.writer.append = lambda *_: None
            elif mishap.startswith("clock"):
                loop.step_wall_clock(-20 if mishap == "clock back" else 3600)
            node.advance(seconds, stalled=mishap == "stall")
            if mishap == "collector update":
                node.collector_update(job)
        figures = node.end(job)
        loop.close()

    if {mishap for *_, mishap in schedule} <= {"none", "collector update", "clock back", "clock on"}:
        assert figures["GPUsReasonUsage"] is None
    if figures["GPUsReasonUsage"] is None:
        total = sum(step[0] for step in schedule)
        average = sum(step[0] * step[1] for step in schedule) / total
        assert figures["GPUsAverageUsage"] == pytest.approx(average, abs=tolerance(total))
        assert figures["GPUsMemoryUsage"] == 1024 * max(step[2] for step in schedule)
        assert figures["GPUsEnergyUsage"] == pytest.approx(total * WATTS, rel=0.05)
