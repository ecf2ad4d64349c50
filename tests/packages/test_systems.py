"""The same two packages under each Python, and on a Debian that has no HTCondor."""

import csv
import io
import re
import shutil
import sys

import pytest

from tests.packages import machines
from tests.packages.machines import REPORTS, Machine, install, packages
from tests.support import images
from tests.support.cache import CHECKOUT
from tests.support.nvidia import A100
from tests.support.waiting import wait_for

pytestmark = pytest.mark.platform

PYTHONS = "3.9", "3.10", "3.11", "3.12", "3.13", "3.14"
# One H100 for 10 hours at 50%.
HISTORY = """\
ClusterId = 1
ProcId = 0
GlobalJobId = "ap#1.0#1793577600"
Owner = "user1"
JobStatus = 4
ExitCode = 0
RequestGPUs = 1
GPUsProvisioned = 1
GPUsAverageUsage = 0.5
GPUsMemoryUsage = 3000
NumJobStarts = 1
NumShadowStarts = 1
LastRemoteHost = "slot1_1@node1"
QDate = 1793577600
JobCurrentStartDate = 1793577600
CompletionDate = 1793613600
EnteredCurrentStatus = 1793613600
RemoteWallClockTime = 36000.0
*** Offset = 0 ClusterId = 1 ProcId = 0 Owner = "user1" CompletionDate = 1793613600
"""


def user_runs(machine, *arguments, check=True):
    return machine.run("condor_gpu_monitor", *arguments, user="user1", check=check, timeout=120)


def assert_it_measures(machine):
    state = "--state-dir", "/home/user1/state"
    pid = machine.spawn("condor_gpu_monitor", "run", "--standalone", *state, user="user1")
    machine.spawn("gpu_load", "90:0.6:3000", user="user1", env={"CUDA_VISIBLE_DEVICES": "0"})
    wait_for(
        lambda: re.search(r"A100.* 60% ", user_runs(machine, "status", *state, check=False).stdout), "60%"
    )
    assert "A100" in user_runs(machine, "export", "prometheus", "--once", *state).stdout
    machine.run("kill", pid, *machine.run("pgrep", "gpu_load").stdout.split())
    wait_for(lambda: not machines.processes(machine, "gpu.monitor"), "its end")
    machine.run("rm", "-r", state[1])


def assert_it_reports(machine):
    machine.write("/tmp/history", HISTORY)
    machine.write("/tmp/rates.csv", "Model,Price\n*,4.00\n")
    sources = "--history-file", "/tmp/history", "--rates", "/tmp/rates.csv"
    bill = user_runs(machine, "report", "cost", "--csv", *sources).stdout
    assert float(next(csv.DictReader(io.StringIO(bill)))["CostTotal"]) == 40
    user_runs(machine, "report", "html", "--output", "pool.html", *sources)
    assert "user1" in machine.path("/home/user1/pool.html").read_text()


@pytest.fixture(scope="module")
def el8():
    with Machine(machines.like_el8(*(it for it in PYTHONS if it != "3.13")), [A100]) as machine:
        install(machine, *packages("rpm"))
        yield machine


@pytest.mark.parametrize("version", PYTHONS)
def test_each_python_measures_and_reports(el8, version):
    el8.shell("rm -f /usr/bin/python3.*")
    assert "needs Python 3.9 or later" in user_runs(el8, "--version", check=False).stderr
    machines.add_python(el8, version)
    assert_it_measures(el8)
    assert_it_reports(el8)
    constraint = "-constraint", 'Owner == "user1"'  # which needs HTCondor's bindings
    assert "user1" in user_runs(el8, "report", "usage", "--history-file", "/tmp/history", *constraint).stdout


def test_debian_12_needs_only_its_python_and_the_bindings():
    with Machine(machines.debian("bookworm"), [A100]) as machine:
        node, reports = packages("deb")
        assert "Warning" not in install(machine, node)
        assert_it_measures(machine)
        for command in "report usage", "lease list", "notify":
            said = user_runs(machine, *command.split(), check=False)
            assert said.returncode == 1 and f"needs the package {REPORTS}" in said.stderr
        install(machine, reports)
        assert "needs HTCondor 23.9 or later" in user_runs(machine, "report", "usage", check=False).stderr
        # Debian 12 has no HTCondor, so the bindings are PyPI's.
        target = "--python-version=3.11", "--target", machine.path("/usr/local/lib/python3.11/dist-packages")
        images._run(sys.executable, "-m", "pip", "install", "--only-binary=:all:", *target, "htcondor")
        assert_it_reports(machine)


def test_a_git_url_installs_everything(tmp_path):
    images._run("git", "-c", f"safe.directory={CHECKOUT}", "clone", "-q", CHECKOUT, tmp_path / "clone")
    images._run(shutil.which("python3"), "-m", "venv", tmp_path / "venv")
    images._run(tmp_path / "venv/bin/pip", "install", f"git+file://{tmp_path}/clone")
    shutil.rmtree(tmp_path / "clone")
    (tmp_path / "history").write_text(HISTORY)

    def run(*arguments):
        return images._run(tmp_path / "venv/bin/condor_gpu_monitor", *arguments, cwd=tmp_path, env={})

    assert "STARTD_CRON_GPU_ACCOUNTING" in run("configure", "--print")
    run("report", "html", "--output", "pool.html", "--history-file", "history")
    assert "user1" in (tmp_path / "pool.html").read_text()
