import os

import pytest

from condor_gpu_monitor.common.host import proc


@pytest.mark.parametrize(
    ("line", "file", "running", "frozen"),
    [
        ("0::/job", "job/cgroup.events", "populated 1\nfrozen 0\n", "populated 1\nfrozen 1\n"),
        ("0::/job", "unified/job/cgroup.events", "frozen 0\n", "frozen 1\n"),
        ("7:freezer:/a:b", "freezer/a:b/freezer.state", "THAWED\n", "FROZEN\n"),
    ],
)
def test_a_frozen_cgroup_halts_its_processes(tmp_path, line, file, running, frozen):
    (tmp_path / file).parent.mkdir(parents=True)
    (tmp_path / file).write_text(running)
    files = proc.freezer_files(frozenset([line, "3:memory:/job"]), str(tmp_path))
    assert not proc.is_halted(os.getpid(), files)
    (tmp_path / file).write_text(frozen)
    assert proc.is_halted(os.getpid(), files)
