"""The snapshot's readers take what any release wrote, and name what is damaged."""

import time

import pytest

from condor_gpu_monitor.admin.diagnose.live import check_monitor
from condor_gpu_monitor.cli.main import main
from condor_gpu_monitor.common.errors import UserError
from condor_gpu_monitor.node.snapshot import read_snapshot
from tests.node.exporters.harness import parse
from tests.node.store.snapshots import device, snapshot, write_snapshot


@pytest.mark.parametrize(
    ("fields", "flaw"),
    [
        ({"pid": "7"}, "pid is no int"),
        ({"pid": True}, "pid is no int"),
        ({"host": None}, "host is no str"),
        ({"interval": float("nan")}, "interval is no float"),
        ({"problems": {"store": 1}}, "one of problems is no str"),
        ({"runs": [{}]}, "one of runs lacks job_id"),
        ({"sources": {"nvml": []}}, "one of sources is no dict"),
        ({"internal_errors": {"count": 1, "last": "KeyError", "time": "now"}}, "time is no float"),
    ],
)
def test_damage_is_named(tmp_path, fields, flaw):
    write_snapshot(tmp_path, snapshot(5, [device()], **fields))
    with pytest.raises(UserError, match=f"is damaged: {flaw}$"):
        read_snapshot(tmp_path)


def test_a_later_releases_fields_are_no_damage(tmp_path):
    write_snapshot(tmp_path, snapshot(5, [device(fan=3)], weather="fine"))
    assert read_snapshot(tmp_path)["devices"][0]["fan"] == 3


def shown(folder, capsys, **fields):
    """What status, Prometheus and diagnose make of a snapshot."""
    write_snapshot(folder, snapshot(time.time(), [device()], **fields))
    assert main(["status", "--state-dir", str(folder)]) == 0
    status = capsys.readouterr().out
    assert main(["export", "prometheus", "--once", "--state-dir", str(folder)]) == 0
    metrics = {
        name: series[0][1] for name, series in parse(capsys.readouterr().out).items() if "internal" in name
    }
    return status, metrics, [f for f in check_monitor(read_snapshot(folder), "/log/ours", set()) if f.cause]


def test_internal_errors_are_seen_everywhere(tmp_path, capsys):
    errors = {"count": 3, "last": "worker: KeyError: 'x'", "time": 1_700_000_000}
    status, metrics, [fault] = shown(tmp_path, capsys, internal_errors=errors)
    assert "3 internal errors" in status and "worker: KeyError: 'x'" in status
    assert metrics == {
        "condor_gpu_monitor_internal_errors_total": 3,
        "condor_gpu_monitor_last_internal_error_timestamp_seconds": 1_700_000_000,
    }
    assert (
        fault.cause == "internal-error" and "3 internal errors" in fault.message and "/log/ours" in fault.fix
    )


@pytest.mark.parametrize(
    ("fields", "series"),
    [
        ({}, {}),
        (
            {"internal_errors": {"count": 0, "last": None, "time": None}},
            {"condor_gpu_monitor_internal_errors_total": 0},
        ),
    ],
)
def test_none_are_zero_and_an_older_monitors_are_unknown(tmp_path, capsys, fields, series):
    status, metrics, faults = shown(tmp_path, capsys, **fields)
    assert ("internal" in status, metrics, faults) == (False, series, [])


@pytest.mark.parametrize("age", [60, -60])
def test_a_snapshot_from_before_the_clock_was_set_back_is_old_too(tmp_path, capsys, age):
    write_snapshot(tmp_path, snapshot(time.time() - age, [device()]))
    assert main(["status", "--state-dir", str(tmp_path)]) == 1 and "silent" in capsys.readouterr().err
    assert [finding.cause for finding in check_monitor(read_snapshot(tmp_path), None, set())] == [
        "monitor-down"
    ]
