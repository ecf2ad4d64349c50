"""Coarser rows, the bounds, and the stored format."""

import random
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from condor_gpu_monitor.common.model import METRICS
from condor_gpu_monitor.node.store.history import open_history
from condor_gpu_monitor.node.store.queries import SampleSelection
from condor_gpu_monitor.node.store.schema import SCALES, TIERS
from tests.node.store.commands import samples, samples_json, sql, store_bytes
from tests.node.store.snapshots import T0, device, fill, job, run, snapshot

HOUR, DAY = 3600, 86400


def steady(start, end, every, busy=0.5, gpus=1):
    metrics = {**dict.fromkeys(METRICS, 0.4321), "utilization": busy}
    devices = [device(index, metrics) for index in range(gpus)]
    return (snapshot(T0 + second, devices, interval=every) for second in range(start + every, end + 1, every))


def utilization(capsys, folder, since, until):
    arguments = (
        "--summary",
        "--metric",
        "utilization",
        "--gpu",
        0,
        "--since",
        T0 + since,
        "--until",
        T0 + until,
    )
    (row,) = samples_json(capsys, folder, *arguments)
    return row["mean"], row["measured_seconds"]


def test_every_metric_has_a_column():
    assert SCALES.keys() == METRICS.keys()


@pytest.mark.parametrize("seed", range(4))
def test_any_range_at_any_step_agrees_with_the_samples(tmp_path, seed):
    """With gaps, uneven intervals, changes of job, missing values and restarts."""
    chance, truth, second, holder = random.Random(seed), [], 0, 1
    for _ in range(5):
        snapshots = []
        for _ in range(300):
            interval = chance.choice([4, 5, 5, 6, 14])
            second += interval + (chance.randrange(9000) if chance.random() < 0.004 else 0)
            holder += chance.random() < 0.02
            metrics = {"power": chance.randrange(50, 700)} if chance.random() < 0.8 else {}
            truth += [(second, interval, power) for power in metrics.values()]
            held = device(0, metrics, jobs=[job(f"{holder}.0")])
            snapshots.append(snapshot(T0 + second, [held], interval=interval))
        fill(tmp_path, snapshots, batch=chance.randrange(1, 50))
    with open_history(str(tmp_path)) as history:
        for _ in range(30):
            grain = chance.choice([1, 60, HOUR])
            since, until = sorted(chance.randrange(-99, second + HOUR) // grain * grain for _ in "ab")
            inside = [entry for entry in truth if since < entry[0] <= until]
            selection = SampleSelection(history, (T0 + since) * 1000, (T0 + until) * 1000, ["0"], [])
            (found,) = selection.summaries(["power"])
            seconds = sum(interval for _, interval, _ in inside)
            assert found.measured_seconds == seconds
            if not inside:
                assert found.mean is None
                continue
            assert found.mean == pytest.approx(sum(i * power for _, i, power in inside) / seconds, abs=0.02)
            assert found.peak == max(power for *_, power in inside)
            assert (found.latest_time, found.latest) == (T0 + inside[-1][0], inside[-1][2])
            by_step = [list(selection.lines(step, ["power"], peaks=True)) for step in TIERS]
            assert len({sum(line.seconds for line in lines) for lines in by_step}) == 1
            assert {max(line.values[0] or 0 for line in lines) for lines in by_step} == {found.peak}


def test_older_data_is_coarser_and_then_goes(capsys, tmp_path):
    old_run, new_run = run(T0, T0 + 60), run(T0 + DAY, T0 + DAY + 60, job_id="8.0")
    fill(tmp_path, steady(0, HOUR, 30, busy=0.9), [old_run], store_days=4)
    fill(tmp_path, steady(DAY, DAY + HOUR, 30, busy=0.3), [new_run], store_days=4)
    fill(tmp_path, steady(4 * DAY + 2 * HOUR, 4 * DAY + 3 * HOUR, 30), store_days=4)
    rows = samples_json(capsys, tmp_path, "--since", T0, "--step", "5s")
    assert [(row["seconds"], row["metrics"]["utilization"]) for row in rows] == [(60, 0.3)] * 60 + [
        (30, 0.5)
    ] * 120
    assert [row["job_id"] for row in samples_json(capsys, tmp_path, "--runs", "--since", T0)] == ["8.0"]
    assert sql(tmp_path, "SELECT count(*) FROM series") == [(2,)]
    # A range within one old minute gets that minute, and says so.
    assert utilization(capsys, tmp_path, DAY + 70, DAY + 80) == (0.3, 60)
    assert "Only coarser rows" in samples(capsys, tmp_path, "--since", T0 + DAY + 70)[2]


def test_short_of_room_the_detail_goes_before_the_history(capsys, tmp_path):
    for hour in range(0, 24, 4):
        fill(tmp_path, steady(hour * HOUR, (hour + 4) * HOUR, 60, gpus=4), batch=3, store_megabytes=1)
        assert store_bytes(tmp_path) <= 1e6
    assert sql(tmp_path, "SELECT count(*) FROM minutes")[0][0] < 4 * 24 * 60 * 0.9
    assert utilization(capsys, tmp_path, 0, DAY) == (0.5, DAY)
    for step in "5s", "1m", "1h":
        rows = samples_json(capsys, tmp_path, "--since", T0, "--gpu", 0, "--step", step)
        assert sum(row["seconds"] for row in rows) == DAY


def test_a_lower_bound_shrinks_the_file(capsys, tmp_path):
    runs = [run(T0, T0 + n, job_id=f"{n}.0", attributes={"Padding": "x" * 900}) for n in range(2000)]
    fill(tmp_path, steady(0, 6 * HOUR, 30, gpus=8), runs)
    assert store_bytes(tmp_path) > 3e6
    fill(tmp_path, steady(6 * HOUR, 6 * HOUR + 60, 30, gpus=8), store_megabytes=1)
    assert store_bytes(tmp_path) <= 1e6
    assert utilization(capsys, tmp_path, 6 * HOUR, 7 * HOUR) == (0.5, 60)


def test_a_clock_set_back_loses_no_sample(capsys, tmp_path):
    fill(tmp_path, [*steady(0, 2 * HOUR + 600, 30, busy=1), *steady(HOUR - 600, 2 * HOUR + 1200, 30, busy=0)])
    assert utilization(capsys, tmp_path, 0, 3 * HOUR) == (round(7800 / 13200, 4), 7800 + 5400)


@pytest.mark.parametrize(("ahead_for", "left"), [(600, (0.5, HOUR)), (2 * HOUR, (None, 0))])
def test_a_clock_that_leaps_ahead_drops_history_only_if_it_stays(capsys, tmp_path, ahead_for, left):
    fill(tmp_path, steady(0, HOUR, 60))
    fill(tmp_path, steady(400 * DAY, 400 * DAY + ahead_for, 60), batch=3)
    fill(tmp_path, steady(2 * HOUR, 3 * HOUR, 60))
    assert utilization(capsys, tmp_path, 0, HOUR) == left
    assert utilization(capsys, tmp_path, HOUR, DAY) == (0.5, HOUR)


def test_impossible_values_are_missing(capsys, tmp_path):
    metrics = {"utilization": float("nan"), "power": float("inf"), "energy": 2.0**64, "temperature": -5.5}
    fill(tmp_path, [snapshot(T0 + 5, [device(0, metrics)])])
    (row,) = samples_json(capsys, tmp_path, "--since", T0)
    assert {name: value for name, value in row["metrics"].items() if value is not None} == {
        "temperature": -5.5
    }


def test_a_copy_of_the_file_alone_can_be_read(capsys, tmp_path):
    fill(tmp_path, steady(0, 60, 5))
    (tmp_path / "copy").mkdir()
    shutil.copy(tmp_path / "history.db", tmp_path / "copy")
    assert utilization(capsys, tmp_path / "copy", 0, 60) == (0.5, 60)
    assert [file.name for file in (tmp_path / "copy").iterdir()] == ["history.db"]


def test_a_store_of_format_1_is_read_and_continued(capsys, tmp_path):
    with closing(sqlite3.connect(tmp_path / "history.db")) as connection:
        connection.executescript(Path(__file__).with_name("format_1.sql").read_text())
    fill(tmp_path, steady(HOUR + 60, HOUR + 240, 5, busy=0.25))
    assert utilization(capsys, tmp_path, 0, 2 * HOUR) == (0.4, 120 + 180)
    rows = samples_json(capsys, tmp_path, "--job", "7.0", "--step", "1h")
    assert [(row["metrics"]["memory_used"], row["metrics"]["power"]) for row in rows] == [
        (2048.5, 312.25)
    ] * 2
    assert samples_json(capsys, tmp_path, "--runs", "--job", "7.0")[0]["attributes"] == {
        "GPUsAverageUsage": 0.625
    }
