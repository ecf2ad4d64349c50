"""`samples` on a store of a known load."""

import csv
import io

import pytest

from tests.node.store.commands import samples, samples_json
from tests.node.store.snapshots import T0, device, fill, job, run, snapshot, uuid

WHOLE = ("--since", T0, "--until", T0 + 600)
ODD_OWNER = '=user2,"x"\x1b[2J\udcff'


def moment(second):
    """On GPU 0, job 7.0 runs at 80% from 62 s to 300 s, then 70.0 at 20%. GPU 1 is lost after 100 s."""
    first, second_job = run(T0 + 62, None), run(T0 + 300, None, job_id="70.0", owner=ODD_OWNER)
    runs = [] if second < 62 else [first] if second <= 300 else [second_job]
    busy = 0 if second <= 60 else 0.48 if second == 65 else 0.8 if second <= 300 else 0.2
    metrics = {"utilization": busy, "memory_used": 2048, "energy": 1000 + 100 * second}
    if second <= 200:
        metrics["temperature"] = 40 + second / 10
    jobs = [job(entry["job_id"], entry["owner"]) for entry in runs]
    sharers = [job("8.0", slot="slot1_2"), job("9.0", slot="slot1_3")]
    devices = [
        device(0, metrics, jobs=jobs, memory_peak=9000 if second == 120 else 2048),
        device(1, {"utilization": 0.5}) if second <= 100 else device(1, health="lost"),
        device(2, {"power": 99.5}, partitioned=True),
        device(2, {"utilization": 1}, id="MIG-12345678-aa", parent_id=uuid(2), instance_id=3, jobs=sharers),
    ]
    return snapshot(T0 + second, devices, runs=runs)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    folder = tmp_path_factory.mktemp("store")
    attributes = {"GPUsAverageUsage": 0.8, "GPUsMemoryUsage": None, "GPUsEnergyUsage": float("nan")}
    fill(folder, map(moment, range(5, 601, 5)), [run(T0 + 62, T0 + 300, attributes=attributes)])
    return folder


def summary(capsys, store, *arguments):
    return {(row["gpu"], row["metric"]): row for row in samples_json(capsys, store, "--summary", *arguments)}


def test_a_row_for_each_sample(capsys, store):
    rows = samples_json(
        capsys, store, "--since", T0 + 65, "--until", T0 + 75, "--gpu", 0, "--metric", "utilization,power"
    )
    assert rows == [
        {
            "time": T0 + second,
            "seconds": 5,
            "gpu": "0",
            "uuid": uuid(0),
            "model": "NVIDIA H100 80GB HBM3",
            "health": "ok",
            "jobs": [job()],
            "metrics": {"utilization": 0.8, "power": None},
        }
        for second in (70, 75)
    ]


def test_latest_mean_and_peak(capsys, store):
    found = summary(capsys, store, *WHOLE)

    def figures(key):
        return [found[key][name] for name in ("latest", "mean", "peak", "measured_seconds")]

    assert figures(("0", "utilization")) == [
        0.2,
        pytest.approx((238 * 0.8 + 300 * 0.2) / 600, abs=1e-4),
        0.8,
        600,
    ]
    assert figures(("0", "memory_used")) == [2048, 2048, 9000, 600]
    assert figures(("0", "temperature")) == [60, 50.25, 60, 200]
    assert found["0", "temperature"]["latest_time"] == T0 + 200
    assert figures(("0", "energy")) == [61000, None, 61000, 600]
    assert figures(("1", "utilization")) == [0.5, 0.5, 0.5, 100]
    assert figures(("0", "power")) == [None, None, None, 0]


@pytest.mark.parametrize("name", ["7.0", "7", "ap.example#7.0#1"])
def test_a_job_has_only_the_samples_that_are_wholly_its_own(capsys, store, name):
    found = summary(capsys, store, "--job", name, "--metric", "utilization")
    assert [(key[0], row["mean"], row["measured_seconds"]) for key, row in found.items()] == [("0", 0.8, 235)]


def test_a_shared_gpu_is_not_passed_off_as_the_job(capsys, store):
    assert "whole GPU's figures" in samples(capsys, store, "--job", "8.0")[2]
    assert samples(capsys, store, "--job", "7.0")[2] == ""


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("1", {"1"}),
        ("0,1", {"0", "1"}),
        (uuid(1), {"1"}),
        (uuid(1)[:12].upper(), {"1"}),
        ("0000:3C:00.0", {"1"}),
        ("2", {"2", "2.3"}),
        (uuid(2), {"2", "2.3"}),
        ("2.3", {"2.3"}),
        ("MIG-12345678", {"2.3"}),
    ],
)
def test_names_of_a_gpu(capsys, store, name, expected):
    assert {row["gpu"] for row in samples_json(capsys, store, *WHOLE, "--gpu", name)} == expected


def test_minutes_have_means_or_peaks(capsys, store):
    def minutes(*more):
        rows = samples_json(
            capsys, store, "--since", T0 + 90, "--until", T0 + 200, "--gpu=0", "--step=1m", *more
        )
        return [
            (r["time"] - T0, r["seconds"], r["metrics"]["memory_used"], r["metrics"]["temperature"])
            for r in rows
        ]

    assert minutes() == [(120, 30, 2048, 50.75), (180, 60, 2048, 55.25), (200, 20, 2048, 59.25)]
    assert minutes("--peaks") == [(120, 30, 9000, 52), (180, 60, 2048, 58), (200, 20, 2048, 60)]


def test_the_table_shows_what_is_missing_as_a_dash(capsys, store, berlin):
    out = samples(capsys, store, "--since", T0 + 595, "--until", T0 + 600, "--gpu", "0,1")[1]
    assert [line.split() for line in out.splitlines()] == [
        ["TIME", "GPU", "UTILIZATION(%)", "MEMORY_USED(MiB)", "POWER(W)", "TEMPERATURE(C)", "HEALTH", "JOBS"],
        ["2025-06-02", "02:10:00", "0", "20.0", "2048", "-", "-", "ok", r'70.0(=user2,"x"\x1b[2J\udcff)'],
        ["2025-06-02", "02:10:00", "1", "-", "-", "-", "-", "lost", "-"],
    ]


def test_csv_keeps_text_as_text_and_leaves_missing_cells_empty(capsys, store):
    out = samples(capsys, store, "-csv", "--since", T0 + 595, "--until", T0 + 600, "--gpu", 0)[1]
    (row,) = csv.DictReader(io.StringIO(out))
    assert row["owners"] == r"""'=user2,"x"\x1b[2J\udcff"""
    assert (row["time"], row["utilization"], row["power"]) == ("2025-06-02T00:10:00Z", "0.2", "")


def test_a_summary_as_a_table_and_as_csv(capsys, store):
    arguments = ("--summary", *WHOLE, "--gpu", 1, "--metric", "utilization,power")
    lines = [line.split() for line in samples(capsys, store, *arguments)[1].splitlines()]
    assert lines[1][:7] == ["1", "utilization", "%", "50.0", "50.0", "50.0", "0:01:40"]
    assert lines[2] == ["1", "power", "W", "-", "-", "-", "-", "-"]
    rows = list(csv.DictReader(io.StringIO(samples(capsys, store, *arguments, "--csv")[1])))
    assert [(row["mean"], row["latest_time"]) for row in rows] == [("0.5", "2025-06-02T00:01:40Z"), ("", "")]


def test_finished_runs(capsys, store):
    (found,) = samples_json(capsys, store, "--runs", "--job", 7)
    assert found["attributes"] == {"GPUsAverageUsage": 0.8, "GPUsMemoryUsage": None, "GPUsEnergyUsage": None}
    assert samples(capsys, store, "--runs", *WHOLE)[1].split()[-6:] == ["0:03:58", "1", "0.80", "-", "-", "-"]
    assert samples(capsys, store, "--runs", "--csv", *WHOLE)[1].endswith(f"{uuid(0)},0.8,,,\n")
    assert samples_json(capsys, store, "--runs", *WHOLE, "--gpu", 1) == []


def test_no_data_is_said_and_never_zero(capsys, store):
    code, out, err = samples(capsys, store, "-json")
    assert (code, out) == (0, "[]\n")
    assert err.startswith("No samples match from")
    assert summary(capsys, store, "--gpu", 0)["0", "utilization"]["mean"] is None
    for text in "' OR 1=1 --", "%", "user1":
        assert samples_json(capsys, store, "--job", text) == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--gpu", "9"], "no GPU '9'; it has 0, 1, 2, 2.3"),
        (["--gpu", "0,"], "--gpu has an empty value"),
        (["--metric", "time); DROP TABLE runs"], "choose from utilization"),
        (["--since", "soon"], "'soon' is not a time"),
        (["--since", "1h", "--until", "2h"], "--since is not before --until"),
        (["--summary", "--step", "1m"], "--summary takes no --step"),
    ],
)
def test_bad_arguments(capsys, store, arguments, message):
    code, out, err = samples(capsys, store, *arguments)
    assert (code, out) == (1, "")
    assert message in err


@pytest.mark.parametrize(("content", "message"), [(None, "does not exist"), (b"junk" * 999, "is damaged")])
def test_a_store_that_cannot_be_read(capsys, tmp_path, content, message):
    if content:
        (tmp_path / "history.db").write_bytes(content)
    code, _, err = samples(capsys, tmp_path)
    assert code == 1
    assert f"history.db {message}" in err
    assert [file.read_bytes() for file in tmp_path.iterdir()] == ([content] if content else [])
