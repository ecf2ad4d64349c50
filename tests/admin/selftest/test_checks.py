"""The reading of nvidia-smi, the load's own account of its work, and the checks of a job's history."""

import time

import pytest
from pytest import approx

from condor_gpu_monitor.admin.selftest import load, smi
from condor_gpu_monitor.admin.selftest.checks import check_history
from condor_gpu_monitor.admin.selftest.result import CallTiming, Check, Result, Totals, from_json, to_json
from condor_gpu_monitor.common.host import clock


def test_nvidia_smi_is_read_past_warnings_absent_values_and_a_cut_line(berlin):
    text = (
        "WARNING: infoROM is corrupted at gpu 0000:3B:00.0\n"
        "1970/01/01 00:01:40.250, 60, 1324, 71.50\n"
        "1970/01/01 00:01:40.350, [N/A], [Insufficient Permissions], [Not Supported]\n"
        "1970/01/01 00:01:40.450, 60, 1324, 7"
    )
    assert smi.parse(text, 90) == [(10.25, 60, 1324, 71.5), (approx(10.35), None, None, None)]


def test_its_opinion_needs_samples_of_the_whole_run():
    samples = [
        smi.SmiSample(t, 80, 900, 200) if 2 < t <= 6 else smi.SmiSample(t, 0, 20, 50) for t in range(12)
    ]
    assert smi.summarize(samples, 2, 10) == approx((0.4, 880, 4 * 200 + 4 * 50, 150))
    for partial in samples[3:], samples[:9], samples[:4] + samples[6:]:
        found = smi.summarize(partial, 2, 10)
        assert found.average is None and found.joules is None


def test_a_load_on_a_busy_host_says_what_it_did_and_not_what_it_was_told(monkeypatch):
    now = [0.0]

    class SlowCuda:
        def spin(self, seconds):
            now[0] += seconds * 4

        def hold(self, mib):
            pass

    monkeypatch.setattr(clock, "now", lambda: now[0])
    monkeypatch.setattr(time, "sleep", lambda seconds: now.__setitem__(0, now[0] + seconds))
    work = load.work_through([load.LoadStep(2, 0, 64), load.LoadStep(10, 0.6, 512)], SlowCuda())
    assert work == approx((0, 12, 2.5, 7, 512), abs=0.05)


@pytest.mark.parametrize("total, most", [(81559, 2048), (None, 2048), (4864, 1216), (1000, 240)])
def test_the_loads_fit_a_small_gpu_in_whole_pages(total, most):
    sizes = [step.mib for steps in load.plan(16, total).values() for step in steps]
    assert max(sizes) == most and not any(size % 2 for size in sizes)


RIGHT = {
    "gpusaverageusage": 0.4,
    "gpusmemoryusage": 2348,
    "gpusenergyusage": 4000.0,
    "gpusdetailusage": {"Start": 1.7e9, "Seconds": 50.2, "Devices": [{"Share": 0.5}]},
}


@pytest.mark.parametrize(
    "ad, failed",
    [
        (RIGHT, []),
        ({**RIGHT, "gpusaverageusage": 0.44}, ["average"]),
        ({**RIGHT, "gpusmemoryusage": 2796}, ["peak MiB"]),
        ({**RIGHT, "gpusenergyusage": 8000.0}, ["energy J"]),
        ({**RIGHT, "gpusdetailusage": {**RIGHT["gpusdetailusage"], "Seconds": 45}}, ["seconds"]),
        ({**RIGHT, "gpusreasonusage": "stops-early"}, ["reason"]),
        ({"gpusaverageusage": "junk"}, ["average", "peak MiB", "energy J", "seconds", "reason"]),
    ],
)
def test_each_wrong_figure_in_the_history_fails_its_own_check(ad, failed):
    totals = Totals(seconds=50, busy_seconds=20, peak=2348, board_joules=8000, watts_swing=250)
    assert [c.figure for c in check_history(ad, totals) if c.verdict != "ok"] == failed


def test_a_jobs_result_is_read_whole_even_from_a_later_release():
    check, timing = (
        Check("idle", "average", "load", "ok", 0.0),
        CallTiming("nvmlInit", 1, 2.0, 2.0, ["SUCCESS"]),
    )
    result = Result(True, {"GPU": "T4"}, None, [check], {}, [timing], Totals(50, 20, None, 8000, 250))
    read = from_json(to_json(result).replace('"note"', '"new": 1, "note"').encode())
    assert read == result and (read.checks[0].verdict, read.totals.seconds) == ("ok", 50)
    for junk in b"", b"[]", b'{"passed": true}', to_json(result).encode()[:-9]:
        with pytest.raises(ValueError):
            from_json(junk)
