from condor_gpu_monitor.common.model import SlotJob
from condor_gpu_monitor.node.startd.startd_history import EndedRun, read_ended_runs


def ad(cluster, end, **changes):
    fields = {
        "AssignedGPUs": '"GPU-1,GPU-2"',
        "ClusterId": cluster,
        "ProcId": 0,
        "GlobalJobId": f'"ap#{cluster}.0#1"',
        "Owner": '"ana"',
        "RemoteHost": '"slot1_2@node"',
        "JobPid": 7,
        "JobStartDate": end - 9,
        "CompletionDate": end,
        "RemoteWallClockTime": 10,
        "Environment": '"' + "x" * 3000 + '"',
        **changes,
    }
    return "".join(f"{name} = {value}\n" for name, value in fields.items()) + "*** Offset = 0\n"


def test_the_gpu_runs_since_a_time_in_a_long_and_rotated_history(tmp_path):
    (tmp_path / "startd_history.20260101T000000").write_text("".join(ad(n, 1000 + n) for n in range(150)))
    others = [
        ad(1, 2000, AssignedGPUs="undefined"),
        ad(2, 2000, JobStartDate=5),
        ad(3, 2000, JobPid="undefined"),
    ]
    (tmp_path / "startd_history").write_text("".join(others) + ad(150, 2000, Notes="{" * 200_000))
    runs = sorted(read_ended_runs(str(tmp_path / "startd_history"), 1101), key=lambda run: run.end)
    assert [run.job.job_id for run in runs] == [f"{n}.0" for n in range(100, 151)]
    assert runs[-1] == EndedRun(
        SlotJob("ap#150.0#1", "150.0", "ana", "slot1_2"), ["GPU-1", "GPU-2"], 1991, 2000
    )
