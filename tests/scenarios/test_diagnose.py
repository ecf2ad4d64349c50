"""Every cause in docs/troubleshooting.md, planted on a real pool."""

import contextlib
import json
import re
import time

import pytest

from tests.support import images
from tests.support.known import assert_figures
from tests.support.nvidia import A100, GPU_IS_LOST, H100, T4, VERSION_MISMATCH, sliced
from tests.support.pool import Pool
from tests.support.waiting import wait_for

pytestmark = pytest.mark.pool

LATER_FILE = "/etc/condor/config.d/zz-site.conf"
STATE = "/var/spool/condor/gpu_monitor"
# A line in a later file, which no daemon has read yet: the cause, and words that the message must have.
SETTINGS = {
    "STARTD.GPU_MONITOR = /usr/libexec/condor/condor_gpu_utilization": (
        "overridden",
        "GPU_MONITOR .*zz-site.conf",
    ),
    "STARTD_CRON_GPUs_MONITOR_EXECUTABLE = /bin/true": ("overridden", "GPU_MONITOR.*zz-site.conf"),
    "STARTD_CRON_JOBLIST = GPUs_MONITOR": ("overridden", "JOBLIST .*zz-site.conf"),
    "STARTD.GPU_MONITOR = /gone/condor_gpu_monitor": ("program-missing", "/gone/"),
    "STARTD_CRON_GPUs_MONITOR_METRICS = SUM:GPUs": ("not-forwarded", "GPUsMemoryUsage"),
    "GPU_MONITOR_IDLE_HOLD_AFTER = 2h": ("bad-knob", "number of seconds"),
    "GPU_MONITOR_IDLE_EXEMPT = Owner ==": ("bad-knob", "not a ClassAd expression"),
    "GPU_MONITOR_DCGM = maybe": ("bad-knob", "true or false"),
    "GPU_MONITOR_DCGM = true": ("dcgm", "dcgmi"),
    "GPU_MONITOR_DEVICE_MAP = GPU-4e80d497=0000:99:00.0": ("unknown-id", "GPU-4e80d497"),
    "this is no knob": ("bad-config", "zz-site.conf"),
}
GPU_FAULTS = {
    "gpu-lost": (0, {"error": GPU_IS_LOST}, "Tesla T4.*lost"),
    "gpu-hung": (1, {"hang": 1}, "H100.*hung"),
    "gpu-failing": (0, {"error": 999}, "Tesla T4.*999"),
    "gpu-junk": (0, {"junk": 1}, "Tesla T4.*impossible"),
    "gpu-unfit": (1, {"recovery_action": 2}, "H100.*asks for a reboot"),
}
DRIVER_FAULTS = {
    "no-driver": ({"error": VERSION_MISMATCH}, "differ in version"),
    "driver-hung": ({"hang": 1}, "hung"),
}


@pytest.fixture(scope="module", params=["23.9", "25-nested"])
def pool(request):
    with Pool(request.param, [T4, H100, sliced(A100, 3)]) as pool:
        pool.wait_for_monitor()
        yield pool


def faults(pool, *arguments, **options):
    done = pool.run(
        "condor_gpu_monitor", "diagnose", *arguments, "--json", check=False, **{"user": "user2", **options}
    )
    report = json.loads(done.stdout)
    found = [finding for finding in report["findings"] if finding["level"] == "fail"]
    assert (done.returncode, report["healthy"], done.stderr) == (int(bool(found)), not found, "")
    assert all(finding["fix"] for finding in found)
    return {finding["cause"]: finding["message"] for finding in reversed(found)}


def await_fault(pool, cause):
    return wait_for(lambda: faults(pool).get(cause), cause, 40)


@contextlib.contextmanager
def undone_by(pool, script, restart=False):
    try:
        yield
    finally:
        pool.shell(script)
        if restart:
            pool.restart_monitor()
        wait_for(lambda: not faults(pool), lambda: f"health: {faults(pool)}", 40)


def test_healthy_node_has_only_notes(pool):
    text = pool.run("condor_gpu_monitor", "diagnose", user="user2").stdout
    assert "FAIL" not in text
    assert re.search(r"^ok .*H100.*utilization, memory, energy, temperature, profiling counters", text, re.M)
    assert re.search(r"^note .*Tesla T4.*no profiling counters", text, re.M)
    assert re.search(r"^note .*MIG 3g.*no utilization", text, re.M)


def test_running_the_monitor_by_hand_disturbs_nothing(pool):
    before = pool.monitor_pid()
    out, errors = pool.path("/tmp/by-hand.out"), pool.path("/tmp/by-hand.err")
    command = "exec $(condor_config_val GPU_MONITOR) >/tmp/by-hand.out 2>/tmp/by-hand.err"
    by_hand = pool.spawn("sh", "-c", command, user="condor")
    wait_for(lambda: out.exists() and out.read_text().count("UptimeGPUsMemoryPeakUsage") >= 3, "its ads")
    pool.run("kill", by_hand)
    assert errors.read_text() == ""
    assert pool.monitor_pid() == before and not faults(pool)


@pytest.mark.parametrize("line", SETTINGS)
def test_setting_on_disk(pool, line):
    cause, words = SETTINGS[line]
    pool.write(LATER_FILE, line + "\n")
    try:
        assert re.search(words, faults(pool)[cause])
    finally:
        pool.path(LATER_FILE).unlink()


@pytest.mark.parametrize("cause", GPU_FAULTS)
def test_gpu_fault(pool, cause):
    number, fields, words = GPU_FAULTS[cause]
    pool.gpus.set(number, **fields)
    with undone_by(pool, ":"):
        text = pool.run("condor_gpu_monitor", "diagnose", check=False).stdout
        pool.gpus.set(number, **dict.fromkeys(fields, 0))
    [line] = [line for line in text.splitlines() if line.startswith("FAIL")]
    assert re.search(rf"{words}.*\[{cause}\]$", line)


@pytest.mark.parametrize("cause", DRIVER_FAULTS)
def test_driver_fault(pool, cause):
    fields, words = DRIVER_FAULTS[cause]
    pool.gpus.set_driver(**fields)
    with undone_by(pool, ":"):
        found = faults(pool)
        pool.gpus.set_driver(**dict.fromkeys(fields, 0))
    assert words in found[cause]


def test_missing_library(pool):
    assert "libnvidia-ml.so.1" in faults(pool, env={"LD_LIBRARY_PATH": ""})["no-driver"]


def test_not_configured(pool):
    pool.run("condor_gpu_monitor", "configure", "--remove")
    with undone_by(pool, "condor_gpu_monitor configure"):
        assert "condor_gpu_utilization" in faults(pool)["not-configured"]


@pytest.mark.parametrize("line", ["START = true", "CLAIM_WORKLIFE = 600"])
def test_a_later_file_that_leaves_out_the_leases(pool, line):
    assert pool.run("condor_gpu_monitor", "configure", "--with", "leases").stderr == ""
    with undone_by(pool, f"rm {LATER_FILE}; condor_gpu_monitor configure --without leases"):
        pool.write(LATER_FILE, line + "\n")
        warned = pool.run("condor_gpu_monitor", "configure").stderr
        assert re.search(rf"{line.split()[0]} in .*zz-site.conf.* leaves out the leases", warned)


def test_paused(pool):
    pool.run("condor_gpu_monitor", "pause")
    with undone_by(pool, "condor_gpu_monitor resume"):
        assert set(faults(pool)) == {"paused"}


def test_stopped_monitor(pool):
    monitor = pool.monitor_pid()
    pool.run("kill", "-STOP", monitor)
    with undone_by(pool, f"kill -CONT {monitor}"):
        assert f"process {monitor} is hung" in await_fault(pool, "monitor-down")


def test_stopped_startd(pool):
    pool.shell("kill -STOP $(pgrep -x condor_startd)")
    with undone_by(pool, "kill -CONT $(pgrep -x condor_startd)"):
        assert "did not answer" in faults(pool)["startd-silent"]


def test_hidden_processes(pool):
    pool.shell("mount -o remount,hidepid=2 /proc")
    with undone_by(pool, "mount -o remount,hidepid=0 /proc"):
        assert "hidepid" in faults(pool)


def test_state_that_cannot_be_written(pool):
    pool.shell(f"mount --bind {STATE}/state.json {STATE}/state.json")  # nothing can replace a mount point
    with undone_by(pool, f"umount {STATE}/state.json"):
        assert "state.json" in await_fault(pool, "cannot-write")


def test_store_that_cannot_be_written(pool):
    pool.shell(f"chown root {STATE}/history.db")
    pool.restart_monitor()
    with undone_by(pool, f"chown condor {STATE}/history.db*", restart=True):
        assert "history.db" in await_fault(pool, "store")


def test_driver_closed_to_the_monitors_user(pool):
    pool.shell("chgrp user2 /sim/bin/new; chmod 750 /sim/bin/new")
    pool.restart_monitor()
    with undone_by(pool, "chmod 755 /sim/bin/new", restart=True):
        assert "though this command can" in await_fault(pool, "monitor-blind")


def test_damaged_install(pool):
    module = f"{images.VENV}/lib/python3*/site-packages/condor_gpu_monitor/node/sampling/worker.py"
    pool.shell(f"mv {module} /tmp/worker.py")
    with undone_by(pool, f"mv /tmp/worker.py {module.removesuffix('worker.py')}"):
        assert "died" in faults(pool)["worker"]


def test_jobs(pool):
    good, without = pool.submit("3:0.5:700", **pool.on(0)), pool.submit("-d , 0:0:0", gpus=0)
    sliced_job, waiting = pool.submit("3:0.5:700", **pool.on(3)), pool.submit("3:0:0", hold="true")
    for job in good, without, sliced_job:
        pool.history(job)
    for job, words in (good, "peak 700 MiB"), (without, "has no GPU"), (waiting, "has not run"):
        assert words in pool.run("condor_gpu_monitor", "diagnose", job).stdout
    assert "no-counters" in faults(pool, sliced_job)["reason"]
    assert "999.0" in faults(pool, "999")["job-not-found"]
    assert "no-schedd" in faults(pool, good, "--name", "<127.0.0.1:9>")
    assert "no job id" in pool.run("condor_gpu_monitor", "diagnose", "1.x", check=False).stderr


def test_jobs_that_ran_without_us():
    with Pool("25-nested", [T4]) as pool:
        pool.wait_for_monitor()
        twice = pool.submit(script="[ -e /sim/again ] || gpu_load 600:0.5:100")
        pool.wait_until_running(twice)
        time.sleep(3)
        pool.shell(f"condor_hold {twice}; touch /sim/again; sleep 2")
        pool.shell("condor_gpu_monitor configure --remove; condor_reconfig")
        time.sleep(2)
        pool.run("condor_release", twice)
        never = pool.submit("2:0.5:100")
        assert pool.history(twice)["GPUsMemoryUsage"] == 100 and pool.history(never)
        assert set(faults(pool, twice)) == {"earlier-run"}
        assert "node1" in faults(pool, never)["node-without-monitor"]


@pytest.mark.parametrize("kind", ["23.9", "25-nested"])
def test_a_running_job_is_judged_by_its_slot(kind):
    with Pool(kind, [T4] * 2, monitor=False) as pool:
        before = pool.submit("600:0.5:100")
        pool.wait_until_running(before)
        assert "node1" in faults(pool, before)["node-without-monitor"]

        pool.shell("condor_gpu_monitor configure; condor_reconfig")
        pool.wait_for_monitor()
        after = pool.submit("600:0.5:700")
        pool.wait_until_running(after)

        def said():
            return pool.run("condor_gpu_monitor", "diagnose", after, user="user2", check=False).stdout

        wait_for(lambda: re.search("peak 700 MiB.*No fault found", said(), re.S), said, every=1)
        pool.run("condor_gpu_monitor", "pause")
        wait_for(lambda: "paused" in faults(pool, after).get("reason", ""), said, every=1)


def test_the_courier_reaches_scratch_that_is_mounted_for_the_starter_alone():
    """As under LVM_HIDE_MOUNT, but with a tmpfs."""

    def prepare(pool):
        mount = 'mount -t tmpfs -o mode=755,uid=condor x /var/lib/condor/execute && exec "$0" "$@"'
        script = f"#!/bin/sh\nexec unshare -m sh -c '{mount}' /usr/sbin/condor_starter \"$@\"\n"
        pool.write("/opt/condor_starter", script)
        pool.run("chmod", "755", "/opt/condor_starter")

    with Pool("23.9", [T4], "STARTER = /opt/condor_starter", prepare=prepare) as pool:
        pool.wait_for_monitor()
        job = pool.submit("6:0.5:100")
        pool.wait_until_running(job)
        assert pool.shell("ls $(condor_config_val EXECUTE)") == ""
        assert_figures(pool.history(job), "6:0.5:100")


def test_a_startd_without_gpus_is_at_fault_only_if_the_bus_has_one():
    with Pool("25-nested", [], "GPU_MONITOR_SYSFS = /sim/sys") as pool:
        assert "nothing to measure" in pool.run("condor_gpu_monitor", "diagnose").stdout
        for name, value in {"vendor": "0x10de", "class": "0x030200"}.items():
            pool.write(f"/sim/sys/bus/pci/devices/0000:3b:00.0/{name}", value)
        assert {"no-gpu-slots", "no-driver"} <= set(faults(pool))


@pytest.mark.parametrize("kind", ["23.9", "25-nested"])
def test_an_access_point_and_a_central_manager_get_their_own_checks(kind):
    with Pool(kind, [T4], monitor=False) as pool:

        def text(daemons):
            """As on another machine of this pool, which has no GPU driver."""
            elsewhere = "MASTER.STARTD_ADDRESS_FILE = /none\nGPU_MONITOR_STATE_DIR = /none\n"
            pool.write(LATER_FILE, f"DAEMON_LIST = MASTER {daemons}\n{elsewhere}")
            return pool.run(
                "condor_gpu_monitor", "diagnose", user="user2", env={"LD_LIBRARY_PATH": ""}
            ).stdout

        before = text("SCHEDD")
        assert re.findall(r"^(\w+) +(\w+)  ", before, re.M) == [
            ("ok", "roles"), ("note", "command"), ("note", "history"), ("ok", "history"),
            ("note", "archive"), ("note", "pool"),
        ]  # fmt: skip
        assert "is an access point\n" in before and "no sign of the monitor: node1" in before
        assert "keeps 40 MiB" in before
        for fix in re.findall(r"fix: (ln .*)", before) + re.findall(r"`(.* --only \w+)`", before):
            pool.shell(fix)
        pool.shell(f"rm {LATER_FILE}; condor_gpu_monitor configure; condor_reconfig")
        wait_for(lambda: pool.slots(direct=True)[0].get("GPUsMonitorVersion"), "the monitor's ad", every=1)
        pool.run("condor_update_machine_ad", "/dev/stdin", input="Poked = true\n")
        wait_for(lambda: pool.slots()[0].get("Poked"), "the collector's update")
        wait_for(lambda: "job(s)" in pool.log("GPUArchiveLog"), "the archive's first update")
        assert "note" not in text("SCHEDD")
        assert re.findall(r"^ok +(\w+)", text("COLLECTOR NEGOTIATOR"), re.M) == ["roles", "pool"]
        pool.write(LATER_FILE, "HISTORY =\n")
        assert set(faults(pool)) == {"no-history"}


def test_a_startd_that_refuses_all_writes_is_no_fault():
    with Pool("23.9", [T4], "STARTD.DENY_WRITE = *\nSTARTD.DENY_ADMINISTRATOR = *") as pool:
        pool.wait_for_monitor()
        assert_figures(pool.history(pool.submit("4:0.5:100")), "4:0.5:100")
        assert not faults(pool)


def test_user_who_may_not_ask_the_startd_and_a_site_that_publishes_every_ad():
    config = """
        STARTD.SEC_READ_AUTHENTICATION = REQUIRED
        STARTD.DENY_READ = user2@*
        STARTD_CRON_AUTOPUBLISH = If_Changed
    """
    with Pool("25-nested", [T4], config) as pool:
        wait_for(lambda: pool.snapshot()["devices"][0]["condor_ids"], "the slots")
        pool.write(LATER_FILE, "STARTER_INITIAL_UPDATE_INTERVAL = 8\n")
        text = pool.run("condor_gpu_monitor", "diagnose", user="user2").stdout
        assert re.search(r"^note .*INITIAL_UPDATE_INTERVAL is 8 in .*zz-site.conf", text, re.M)
        assert re.search(r"^note .*answers the monitor but not you", text, re.M)
        assert re.search(r"^note .*AUTOPUBLISH in .*50-site.conf", text, re.M)
