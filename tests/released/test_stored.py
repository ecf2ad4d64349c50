"""What the released version stored is opened whole and continued, and its knobs and codes hold."""

import json
import sqlite3
from contextlib import closing

import pytest

from condor_gpu_monitor.cli.main import main
from condor_gpu_monitor.common.reasons import explain
from condor_gpu_monitor.common.settings import Settings, parse_settings
from condor_gpu_monitor.node.exporters.position import Position
from condor_gpu_monitor.node.exporters.relay import Relay
from condor_gpu_monitor.node.snapshot import read_snapshot
from condor_gpu_monitor.node.store.bounds import Bounds
from condor_gpu_monitor.node.store.writer import Writer
from tests.node.store.snapshots import T0, device, fill, run, snapshot
from tests.released import attributes, transcripts
from tests.released.transcripts import NOW
from tests.support.cache import CHECKOUT


@pytest.fixture
def folder(tmp_path):
    with transcripts.setting(tmp_path):
        yield tmp_path


def rows(command):
    done = transcripts.run(f"{command} --json")
    assert done.code == 0
    return json.loads(done.out)


def test_the_store_keeps_every_sample_and_run_when_it_is_continued(folder):
    queries = [f"samples --state-dir . --since 3h {what}" for what in ("--step 5s --metric all", "--runs")]
    samples, runs = map(rows, queries)
    with closing(sqlite3.connect(folder / "history.db")) as connection:
        assert connection.execute("SELECT count(*) FROM samples").fetchone() == (len(samples),) == (48,)
    fill(folder, [snapshot(NOW - 5, [device(0, {"utilization": 0.5})])])
    (*kept, added), runs_now = map(rows, queries)
    assert (kept, runs_now, len(runs), added["metrics"]["utilization"]) == (samples, runs, 1, 0.5)


def cells(file):
    with closing(sqlite3.connect(file)) as connection:
        connection.row_factory = lambda cursor, row: {
            column[0]: cell for column, cell in zip(cursor.description, row) if cell is not None
        }
        tables = connection.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall()
        found = {t["name"]: connection.execute(f"SELECT * FROM {t['name']}").fetchall() for t in tables}
        return connection.execute("PRAGMA user_version").fetchone()["user_version"], found


def test_the_leases_are_migrated_by_a_writer_alone_and_no_cell_changes(folder):
    version, before = cells(folder / "leases.db")
    assert rows("lease list --all") and cells(folder / "leases.db") == (1, before)
    assert rows("lease apply") == []
    assert (version, cells(folder / "leases.db")) == (1, (2, before))


def test_the_migration_of_the_store_changes_no_cell(folder):
    version, before = cells(folder / "history.db")
    Writer(str(folder / "history.db"), Bounds.of(Settings())).close()
    assert (version, cells(folder / "history.db")) == (1, (2, before))
    assert all(before[table] for table in ("samples", "minutes", "runs"))


def test_an_hour_that_spans_the_migration_is_summed_up_whole(folder):
    with closing(sqlite3.connect(folder / "history.db")) as connection:
        (latest,) = connection.execute("SELECT latest / 1000 FROM progress").fetchone()
    query = "samples --state-dir . --since 3h --step 1h --metric utilization,pcie_replays"
    before = rows(query)
    fill(
        folder, [snapshot(time, [device(9, {"pcie_replays": 7})]) for time in (latest + 5, NOW - 5, NOW + 5)]
    )
    after = rows(query)
    assert [row for row in after if row["gpu"] != "9"] == before
    assert {row["metrics"]["pcie_replays"] for row in after if row["gpu"] == "9"} == {7}


def test_the_leases_and_their_log_are_kept_when_one_is_added(folder):
    leases, log = rows("lease list --all"), rows("lease log")
    rows("lease add --owner user3 --machine node4 --gpus CUDA0 --model T4 --reason test --for 1d")
    assert (len(leases), len(log)) == (3, 5)
    assert (rows("lease list --all")[:-1], rows("lease log")[:-1]) == (leases, log)


def test_an_exporter_goes_on_from_its_position(folder):
    class Receiver:
        name, metrics, max_age, windows_per_send = "http://localhost:4318/v1/metrics", ["energy"], 86400, 100
        send = (windows := []).extend

    warnings = []
    assert Relay(
        str(folder), Receiver(), Position("otlp-position.json"), 10, None, warnings.append
    ).send_next()
    assert [window.end / 1000 for window in Receiver.windows] == list(range(NOW - 3590, NOW - 3510, 10))
    assert warnings == []


def test_the_snapshot_is_read_whole(folder):
    read, stored = read_snapshot(str(folder)), json.loads((folder / "snapshot.json").read_text())
    devices = [(read["devices"][number], device) for number, device in enumerate(stored.pop("devices"))]
    assert devices and all(ours.items() >= theirs.items() for ours, theirs in [(read, stored), *devices])


def test_a_store_of_format_2_is_continued_whole(tmp_path, capsys):
    def printed(*options):
        assert (
            main(["samples", "--state-dir", str(tmp_path), "--since", "2020-01-01", "--json", *options]) == 0
        )
        return json.loads(capsys.readouterr().out)

    with closing(sqlite3.connect(tmp_path / "history.db")) as connection:
        connection.executescript((CHECKOUT / "tests/node/store/format_2.sql").read_text())
    _, before = cells(tmp_path / "history.db")
    fill(tmp_path, [snapshot(T0 + 75, [device(0, {"utilization": 0.75})])], [run(T0 + 40, T0 + 70)])
    version, after = cells(tmp_path / "history.db")
    assert version == 2 and all(
        after[name][: len(before[name])] == before[name] for name in ("samples", "minutes", "runs")
    )
    assert (len(before["samples"]), len(after["samples"])) == (14, 15)
    assert [entry["attributes"] for entry in printed("--runs")] == [{"GPUsAverageUsage": 0.5}, {}]


@pytest.mark.parametrize(
    ("knob", "text", "value"),
    [
        ("STATE_DIR", "/srv/gpu", "/srv/gpu"),
        ("PROFILING", "false", False),
        ("DCGM", "true", True),
        ("DCGMI", "/opt/dcgmi", "/opt/dcgmi"),
        ("DEVICE_MAP", "OCL0=0000:3b:00.0", {"OCL0": "0000:3b:00.0"}),
        ("SYSFS", "/host/sys", "/host/sys"),
        ("STORE", "false", False),
        ("STORE_DAYS", "7", 7),
        ("STORE_MEGABYTES", "50", 50),
    ],
)
def test_a_released_knob(knob, text, value):
    settings, complaints = parse_settings({f"GPU_MONITOR_{knob}": text}, Settings())
    assert (getattr(settings, knob.lower()), complaints) == (value, [])


def test_each_released_reason_is_still_explained():
    assert [code for code in attributes.REASONS if explain(code) == code] == []
