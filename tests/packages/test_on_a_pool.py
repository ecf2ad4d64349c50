"""The packages' life on a one-machine pool, from their install to their removal."""

import json

import pytest

from condor_gpu_monitor import __version__
from tests.packages import machines
from tests.packages.machines import NEXT_VERSION, NODE, REPORTS, install, packages, processes
from tests.support import images
from tests.support.known import assert_figures
from tests.support.nvidia import A100
from tests.support.pool import KINDS, Pool
from tests.support.waiting import wait_for

pytestmark = pytest.mark.platform

UNTIL_TOLD = "gpu_load 3:0.6:9000; gpu_load 900:0.6:1000 & until [ -e /sim/$1 ]; do sleep 0.2; done; kill $!"
OURS, COURIER = "python.* /usr/bin/condor_gpu_monitor", r"courier\.py"
HOME = "/usr/lib/condor-gpu-monitor"


def stock_monitor_runs(pool):
    return pool.run("pgrep", "--exact", "condor_gpu_util", check=False).stdout


def start_long_job(pool, name):
    """Returns once its peak is past, so that only figures which were kept can show that."""
    job = pool.submit(script=UNTIL_TOLD, arguments=name)
    pool.wait_until_running(job)
    wait_for(lambda: processes(pool, "^gpu_load 900"), pool._logs)
    return job


def end_long_job(pool, job, name):
    pool.write(f"/sim/{name}", "")
    ad = pool.history(job)
    detail = ad["GPUsDetailUsage"]
    assert_figures(ad, f"3:0.6:9000 {detail['Seconds'] - 3}:0.6:1000")
    assert detail["Final"] is True
    assert detail["Seconds"] == pytest.approx(ad["ActivationExecutionDuration"], abs=2)


def await_health(pool):
    pool.wait_for_monitor()
    said = []

    def is_well():
        said[:] = [pool.run("condor_gpu_monitor", "diagnose", check=False)]
        return not said[0].returncode

    wait_for(is_well, lambda: said[0].stdout + said[0].stderr, every=1)


def pool_for(form, kind, layers):
    """A pool with HTCondor's own monitor. For an rpm, the machine is like EL8 with Python 3.9."""
    if form == "deb":
        return Pool(kind, [A100], monitor=False, layers=layers(KINDS[kind][0]))
    options = {"layers": machines.like_el8("3.9"), "prepare": lambda pool: machines.add_python(pool, "3.9")}
    return Pool(kind, [A100], monitor=False, **options)


@pytest.fixture(scope="module", params=["deb 23.9", "deb 25-nested", "rpm 23.9"])
def node(request):
    """It begins with HTCondor's own monitor. Each test goes on from the one before."""
    form, kind = request.param.split()
    files = packages(form), machines.next_packages(form)
    with pool_for(form, kind, machines.debian) as pool:
        pool.form, (pool.packages, pool.next_packages) = form, files
        wait_for(lambda: stock_monitor_runs(pool), pool._logs)
        yield pool


def test_the_package_and_a_reconfig_give_right_figures(node):
    said = install(node, node.packages[0])
    assert f"root process, the courier: {HOME}/condor_gpu_monitor/courier.py" in said
    assert "condor_reconfig" in said and "Warning" not in said
    node.run("condor_reconfig")
    await_health(node)
    assert len(processes(node, COURIER)) == (node.kind == "23.9")
    assert_figures(node.history(node.submit("5:0.7:3000")), "5:0.7:3000")


def test_the_reports_package_keeps_the_history_and_the_archive_at_once(node):
    assert f"needs the package {REPORTS}" in node.run("condor_gpu_monitor", "report", check=False).stderr
    said = install(node, node.packages[1])
    assert " GB" in said and "Warning" not in said
    assert "104857600" in node.shell("condor_config_val -schedd MAX_HISTORY_LOG")
    archive = node.path(node.shell("condor_config_val GPU_MONITOR_ARCHIVE").strip())
    wait_for(lambda: list(archive.rglob("runs*/**/*.parquet")), node._logs, 120)


def test_a_user_can_run_each_library(node):
    def run(*arguments):
        return node.run("condor_gpu_monitor", *arguments, user="user1").stdout

    assert "3,000 MiB" in run("report", "job", "1.0")
    assert "user1" in run("report", "job", "1.0", "--watch") + run("report", "usage")
    assert "A100" in run("report", "capacity")
    assert "A100" in run("export", "prometheus", "--once")
    run("report", "html", "--output", "pool.html")
    assert "user1" in node.path("/home/user1/pool.html").read_text()


def test_an_upgrade_keeps_a_running_jobs_figures(node):
    node.run("condor_gpu_monitor", "configure", "--with", "idle-mark")
    policy = node.path("/etc/condor/config.d/99-gpu-monitor-idle-mark.conf")
    current = policy.read_text()
    policy.write_text("".join(current.splitlines(True)[:-1]))  # as an earlier version, with a line less
    job = start_long_job(node, "upgraded")
    assert "the courier: " in install(node, *node.next_packages)
    assert policy.read_text() == current
    wait_for(lambda: node.snapshot()["program_version"] == NEXT_VERSION, node._logs)
    node.run("condor_reconfig")
    await_health(node)
    end_long_job(node, job, "upgraded")
    assert "internal error" not in node.log("GPUMonitorLog")


def test_removal_brings_the_stock_monitor_back_and_keeps_the_data(node):
    node.write("/tmp/leases.csv", "Owner,Machine,Start,Expires,Reason\nuser1,node1,2090-01-01,1d,test\n")
    node.run("condor_gpu_monitor", "lease", "import", "/tmp/leases.csv")
    leases = node.path("/var/lib/condor_gpu_monitor/leases.db").read_bytes()
    history_limit = node.shell("condor_config_val -schedd MAX_HISTORY_LOG")
    archive = node.shell("condor_config_val GPU_MONITOR_ARCHIVE").strip()
    job = start_long_job(node, "removed")

    assert "condor_reconfig" in machines.remove(node, node.form, REPORTS, NODE)
    node.run("condor_reconfig")
    wait_for(lambda: stock_monitor_runs(node) and not processes(node, f"{OURS}|{HOME}"), node._logs)
    node.write("/sim/removed", "")
    ad = node.history(job)
    assert (ad["ExitCode"], ad["NumJobStarts"]) == (0, 1)
    assert not node.path(HOME).exists() and not node.path("/usr/bin/condor_gpu_monitor").exists()
    left = sorted(file.name for file in node.path("/etc/condor/config.d").glob("*gpu-monitor*"))
    assert left == ["99-gpu-monitor-history.conf", "99-gpu-monitor-keep-store.conf"]

    node.write("/var/spool/condor/litter", "")
    node.run("condor_preen", "-remove")
    assert not node.path("/var/spool/condor/litter").exists()
    assert node.path("/var/lib/condor_gpu_monitor/leases.db").read_bytes() == leases
    assert node.shell("condor_config_val -schedd MAX_HISTORY_LOG") == history_limit
    assert list(node.path(archive).rglob("*.parquet"))

    install(node, *node.packages)
    assert "user1" in node.run("condor_gpu_monitor", "report", "usage").stdout
    assert not node.path("/etc/condor/config.d/99-gpu-monitor-keep-store.conf").exists()
    (run,) = json.loads(node.run("condor_gpu_monitor", "samples", "--runs", "--job", "1.0", "--json").stdout)
    assert run["attributes"]["GPUsMemoryUsage"] == pytest.approx(3000, abs=2)


def test_a_node_moves_from_pip_to_the_package_under_a_running_job():
    deb = packages("deb")[0]
    with Pool("23.9", [A100]) as pool:
        pool.run("ln", "-s", f"{images.VENV}/bin/condor_gpu_monitor", "/usr/local/bin/")
        await_health(pool)
        job = start_long_job(pool, "moved")
        assert "/usr/local/bin/condor_gpu_monitor hides the package's own" in install(pool, deb)
        pool.run("condor_reconfig")
        wait_for(lambda: processes(pool, OURS), pool._logs)
        pool.run("rm", "-r", images.VENV, "/usr/local/bin/condor_gpu_monitor")
        await_health(pool)
        end_long_job(pool, job, "moved")
        pool.restart_monitor()
        wait_for(lambda: processes(pool, f"{HOME}/.*{COURIER}"), pool._logs)
        assert not processes(pool, images.VENV)
        await_health(pool)
        assert_figures(pool.history(pool.submit("3:0.7:3000")), "3:0.7:3000")


@pytest.mark.parametrize("form, kind", [("deb", "23.9"), ("deb", "25-nested"), ("rpm", "23.9")])
def test_an_upgrade_from_the_releases_one_package_loses_no_figure_setting_or_command(form, kind):
    released, files = machines.released_package(form), packages(form)
    with pool_for(form, kind, machines.debian_for_the_release) as pool:
        if form == "rpm":
            machines.add_the_releases_libraries(pool)
        install(pool, released)
        pool.run("condor_gpu_monitor", "configure", "--with", "idle-hold")
        history = "/etc/condor/config.d/99-gpu-monitor-history.conf"
        pool.write(history, pool.shell("condor_gpu_monitor configure --print --only history"))
        pool.write("/etc/condor/config.d/60-site.conf", "GPU_MONITOR_HISTORY_FILES = 77\n")
        pool.run("condor_reconfig")
        await_health(pool)
        earlier = pool.history(pool.submit("3:0.7:3000"))
        job = start_long_job(pool, "upgraded")

        said = install(pool, *files)
        assert "Warning" not in said and "unable to delete" not in said
        wait_for(lambda: pool.snapshot()["program_version"] == __version__, pool._logs)
        pool.run("condor_reconfig")
        await_health(pool)
        end_long_job(pool, job, "upgraded")
        assert "GPU" in pool.shell("condor_config_val -startd WANT_HOLD_REASON")
        assert "77" in pool.shell("condor_config_val -schedd MAX_HISTORY_ROTATIONS")
        assert "3,000 MiB" in pool.shell(f"condor_gpu_monitor report job {earlier['ClusterId']}.0")
        assert len(json.loads(pool.shell("condor_gpu_monitor samples --runs --json"))) == 2
        assert not pool.path(f"{HOME}/condor_gpu_monitor/reports").exists()
