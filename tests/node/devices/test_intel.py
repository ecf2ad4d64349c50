import os
import shutil

import pytest
from pytest import approx

from condor_gpu_monitor.common.model import LOST
from condor_gpu_monitor.node.devices import sysfs
from condor_gpu_monitor.node.devices.intel import source as source_intel
from condor_gpu_monitor.node.devices.protocol import DeviceError
from tests.node.devices.readings import Bench, mean, peak, seconds, spans_of
from tests.support.cards import ARC_I915, ARC_XE, watts

STARTD, MONITOR, STARTER, SHELL, JOB, SECOND_JOB, STRANGER = 10, 11, 20, 21, 22, 23, 99
CYCLES_A_SECOND = 19_200_000

either_driver = pytest.mark.parametrize("card", [ARC_I915, ARC_XE], ids=["i915", "xe"])


class Proc:
    """A /proc with a startd, one starter and its job, whose DRM files follow the first card's load."""

    def __init__(self, root):
        self.root = root
        self.add("self", "python3", MONITOR)
        self.add(STARTD, "condor_startd", 1, MONITOR, STARTER)
        self.add(MONITOR, "condor_gpu_moni", STARTD)
        self.add(STARTER, "condor_starter", STARTD, SHELL)
        self.add(SHELL, "a) b", STARTER, JOB, SECOND_JOB)
        for pid in JOB, SECOND_JOB:
            self.add(pid, "python3", SHELL)
        self.add(STRANGER, "Xorg", 1)

    def add(self, pid, name, parent, *children):
        for folder in f"task/{pid}", "fd", "fdinfo":
            (self.root / f"{pid}/{folder}").mkdir(parents=True, exist_ok=True)
        (self.root / f"{pid}/comm").write_text(f"{name}\n")
        (self.root / f"{pid}/stat").write_text(f"{pid} ({name}) S {parent} 0 0\n")
        (self.root / f"{pid}/task/{pid}/children").write_text("".join(f"{child} " for child in children))

    def follow(self, cards):
        for pid in JOB, SECOND_JOB:
            for folder in "fd", "fdinfo":
                shutil.rmtree(self.root / f"{pid}/{folder}")
                (self.root / f"{pid}/{folder}").mkdir()
        for interval in cards.journal.running(0, cards.time):
            busy = cards.journal.busy_seconds(0, 0, cards.time, pid=interval.pid)
            size = f"{interval.memory:.0f} MiB" if cards.time % 0.5 else f"{interval.memory * 1024:.0f} KiB"
            lines = [f"drm-client-id:\t{interval.pid + 500}", f"drm-pdev:\t{cards.address(0)}"]
            if cards.cards[0]["driver"] == "i915":
                lines += [f"drm-engine-compute:\t{busy * 1e9:.0f} ns", "drm-engine-capacity-compute:\t4"]
                lines += [f"drm-engine-video:\t{cards.time * 1e9:.0f} ns", f"drm-resident-local0:\t{size}"]
            else:
                lines += [f"drm-cycles-ccs:\t{busy * CYCLES_A_SECOND:.0f}", f"drm-resident-vram0:\t{size}"]
                lines += [f"drm-total-cycles-ccs:\t{cards.time * CYCLES_A_SECOND:.0f}"]
            for descriptor in 4, 5:  # the second is a duplicate
                link = self.root / f"{interval.pid}/fd/{descriptor}"
                link.unlink(missing_ok=True)
                link.symlink_to("/dev/dri/renderD128")
                text = "\n".join(["pos:\t0", *lines, "drm-resident-system0:\t64 MiB"])
                (self.root / f"{interval.pid}/fdinfo/{descriptor}").write_text(text)


@pytest.fixture
def bench(monkeypatch, tmp_path):
    def start(card, readable=True):
        proc, listdir = Proc(tmp_path / "proc"), os.listdir

        def as_another_user(folder):
            if str(folder).endswith("/fd"):
                raise PermissionError
            return listdir(folder)

        if not readable:
            monkeypatch.setattr(os, "listdir", as_another_user)
        rig = Bench(
            monkeypatch, tmp_path, lambda settings: source_intel.open_source(settings, proc.root), [card]
        )
        rig.proc, rig.before_poll = proc, lambda: proc.follow(rig.cards)
        rig.run(1)
        return rig

    return start


@either_driver
def test_another_users_job_has_the_time_awake_flagged_and_energy_but_no_memory(bench, card):
    rig = bench(card, readable=False)
    rig.cards.load(0, 0.6, 2048, JOB)
    readings = rig.run(3)[0]
    assert (seconds(spans_of(readings)), mean(spans_of(readings))) == (3, approx(0.6, abs=0.005))
    assert mean(spans_of(readings, "power")) == approx(watts(0.6), abs=0.1)
    assert readings[-1].reasons == {"utilization": "awake-time", "memory_used": "no-permission"}
    assert readings[-1].processes is None and "memory_used" not in readings[-1].gauges


@either_driver
def test_an_idle_card_is_zero_without_doubt(bench, card):
    readings = bench(card, readable=False).run(2)[0]
    assert mean(spans_of(readings)) == 0
    assert not any("utilization" in reading.reasons for reading in readings)


@either_driver
def test_our_own_users_job_has_its_busy_time_and_memory(bench, card):
    rig = bench({**card, "lingers": 2})
    rig.cards.load(0, 0.4, 2048, JOB)
    readings = rig.run(3)[0]
    assert (seconds(spans_of(readings)), mean(spans_of(readings))) == (2.75, approx(0.4, abs=0.005))
    assert {reading.gauges["memory_used"] for reading in readings} == {2048}
    rig.wait(0.1)
    rig.cards.unload(0, JOB)
    assert not any(reading.reasons for reading in readings + rig.run(1)[0])


@either_driver
def test_sharers_have_a_weight_each_and_a_stranger_is_left_out(bench, card):
    rig = bench(card)
    rig.cards.load(0, 0.5, 1000, JOB)
    rig.cards.load(0, 0.2, 300, SECOND_JOB)
    rig.cards.load(0, 0.1, 700, STRANGER)
    last = rig.run(2)[0][-1]
    assert [process[:3] for process in last.processes] == [
        (JOB, 1000, approx(0.5, abs=0.005)),
        (SECOND_JOB, 300, approx(0.2, abs=0.005)),
    ]
    assert (mean(spans_of([last])), peak([last])) == (approx(0.7, abs=0.005), 1300)


def test_a_client_counter_that_steps_back_is_not_counted_twice(bench):
    rig = bench({**ARC_I915, "lingers": 2})
    rig.cards.load(0, 0.4, 100, JOB)
    rig.run(1)

    def step_back():
        for file in (rig.proc.root / f"{JOB}/fdinfo").iterdir():
            file.write_text(file.read_text().replace("compute:\t400000000 ns", "compute:\t100000000 ns"))

    follow, rig.before_poll = rig.before_poll, step_back
    readings = rig.run(0.25)[0]
    rig.before_poll = follow
    assert mean(spans_of(readings + rig.run(0.25)[0])) == approx(0.4, abs=0.005)


def test_a_docker_job_is_not_taken_for_one_that_uses_nothing(bench):
    rig = bench(ARC_XE)
    rig.proc.add(SHELL, "docker", STARTER)
    idle = rig.run(2)[0][-1]
    rig.cards.load(0, 0.6, 2048, STRANGER)
    assert idle.reasons == {"memory_used": "no-permission"}
    assert mean(spans_of(rig.run(1)[0])) == approx(0.6, abs=0.005)


def test_work_for_a_client_that_cannot_be_found_falls_back_to_the_time_awake(bench):
    rig = bench(ARC_XE)
    rig.cards.load(0, 0.6, 2048, STRANGER)
    last = rig.run(4)[0][-1]
    assert mean(spans_of([last])) == approx(0.6, abs=0.005)
    assert last.reasons == {"utilization": "awake-time", "memory_used": "no-memory-figure"}


@pytest.mark.parametrize("files, children", [(5001, 0), (0, 900)])
def test_a_job_with_very_many_files_or_children_is_not_searched(bench, files, children):
    rig = bench(ARC_XE)
    rig.proc.add(SHELL, "sh", STARTER, JOB, *range(1000, 1000 + children))
    for descriptor in range(files):
        (rig.proc.root / f"{SHELL}/fd/{descriptor}").symlink_to("/dev/null")
    rig.cards.load(0, 0.6, 2048, JOB)
    assert rig.run(0.5)[0][-1].reasons == {"utilization": "awake-time", "memory_used": "no-memory-figure"}


def test_the_hosts_other_processes_are_never_read(bench, monkeypatch):
    rig, opened, read = bench(ARC_XE), [], sysfs.read_bytes
    monkeypatch.setattr(sysfs, "read_bytes", lambda path: opened.append(path) or read(path))
    rig.run(2)
    assert any(f"/proc/{JOB}/" in path for path in opened)
    assert not any(f"/proc/{STRANGER}/" in path for path in opened)


def test_the_sleep_counter_wraps(bench):
    rig = bench({**ARC_I915, "slept_before": 2**32 - 102_100}, readable=False)
    rig.cards.load(0, 0.5, 100, JOB)
    assert [span.value for span in spans_of(rig.run(4)[0])] == approx([0.5] * 16, abs=0.005)


@pytest.mark.parametrize(
    "card", [{**ARC_XE, "dead_counters": True}, {**ARC_I915, "files": {"gt/gt0/rc6_enable": 0}}]
)
def test_a_card_that_cannot_sleep_is_not_called_busy(bench, card):
    readings = bench(card, readable=False).run(1)[0]
    assert spans_of(readings) == []
    assert readings[-1].reasons["utilization"] == "no-counters"


@either_driver
def test_a_suspended_card_is_idle_and_its_counters_are_left_alone(bench, card):
    readings = bench({**card, "asleep": True}).run(2)[0]
    assert (seconds(spans_of(readings)), mean(spans_of(readings)), peak(readings)) == (2, 0, 0)


def test_a_card_that_leaves_the_bus_is_lost(bench):
    rig = bench(ARC_XE)
    board = rig.board(0)
    rig.cards.cards[0]["gone"] = True
    rig.wait(1)
    with pytest.raises(DeviceError) as raised:
        board.read(False)
    assert raised.value.health == LOST
