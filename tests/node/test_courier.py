"""The courier as the master starts it, as root, with a process that poses as a starter."""

import errno
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from condor_gpu_monitor import courier
from condor_gpu_monitor.admin.configure.privilege import writable_by_others
from condor_gpu_monitor.common.attributes.job import NOT_MEASURED
from tests.support.waiting import wait_for

as_root = pytest.mark.skipif(os.geteuid() != 0, reason="the courier needs root")
MONITOR, USER, LINE, ALWAYS = 2100, 2101, "GPUsMemoryUsage = 8192\n", 1e18


def test_it_lets_through_exactly_our_attributes():
    assert {name.decode() for name in courier.ATTRIBUTES} == NOT_MEASURED.keys()


class Rig:
    def __init__(self, folder):
        self.folder, self.path, self.processes = folder, str(folder / "lock/socket"), []
        folder.chmod(0o755)
        (folder / "lock").mkdir()
        os.chown(folder / "lock", MONITOR, MONITOR)
        shutil.copy(shutil.which("sleep"), folder / "condor_starter")
        self.program = shutil.copy(courier.__file__, folder)
        words = [sys.executable, "-I", "-S", self.program, self.path, folder, f"{MONITOR}.{MONITOR}"]
        self.courier = self.spawn(words, extra_groups=[4242])
        self.link = wait_for(self.try_to_connect, "the courier's socket", every=0.02)

    def spawn(self, words, **options):
        self.processes.append(subprocess.Popen(words, **options))
        return self.processes[-1]

    def starter(self, owner=USER, program="condor_starter", **options):
        pid = self.spawn([self.folder / program, "600"], **options).pid
        (self.folder / f"dir_{pid}").mkdir(0o700)
        os.chown(self.folder / f"dir_{pid}", owner, owner)
        return pid, self.folder / f"dir_{pid}/.update.ad"

    def try_to_connect(self, uid=MONITOR):
        link = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        link.settimeout(20)
        os.seteuid(uid)
        try:
            return link.close() if link.connect_ex(self.path) else link
        finally:
            os.seteuid(0)

    def ask(self, pid, text=LINE, create_until=ALWAYS):
        self.link.send(f"{pid} {create_until}\n{text}".encode())
        return int(self.link.recv(64).split()[1])


@pytest.fixture
def rig():
    with tempfile.TemporaryDirectory() as folder:
        made = Rig(Path(folder))
        yield made
        made.link.close()
        for process in made.processes:
            process.kill()
            process.wait()


@as_root
@pytest.mark.node
class TestAsRoot:
    def test_it_writes_as_the_folders_owner_and_makes_the_file_only_in_time(self, rig):
        pid, file = rig.starter()
        assert rig.ask(pid, create_until=1) == errno.ENOENT
        rig.courier.send_signal(signal.SIGHUP)
        assert (rig.ask(pid), rig.ask(pid, create_until=0)) == (0, 0)
        assert (file.read_text(), file.stat().st_uid, file.stat().st_gid) == (2 * LINE, USER, USER)

    @pytest.mark.parametrize(("owner", "outcome"), [(MONITOR, errno.ENOENT), (0, errno.EPERM)])
    def test_it_waits_until_the_folder_is_the_jobs(self, rig, owner, outcome):
        pid, file = rig.starter(owner)
        assert rig.ask(pid) == outcome and not file.exists()

    def test_a_file_of_the_wrong_owner_is_replaced_but_not_under_a_running_job(self, rig):
        pid, file = rig.starter()
        file.touch(0o644)
        os.chown(file, MONITOR, MONITOR)
        assert rig.ask(pid, create_until=0) == errno.EACCES
        assert (rig.ask(pid), file.read_text(), file.stat().st_uid) == (0, LINE, USER)

    def test_it_takes_only_the_pid_of_a_starter_that_root_started(self, rig):
        for pid, file in rig.starter(program=shutil.which("sleep")), rig.starter(user=USER):
            assert rig.ask(pid) == errno.ESRCH and not file.exists()
        assert rig.ask("../1") == errno.EINVAL

    @pytest.mark.parametrize(
        "text", ["Owner = 1\n", LINE + "\n", LINE.strip(), "GPUsMemoryUsage = 1\rOwner = 1\n"]
    )
    def test_it_writes_only_whole_lines_of_our_attributes(self, rig, text):
        pid, file = rig.starter()
        assert rig.ask(pid, text) == errno.EINVAL and not file.exists()

    def test_it_serves_only_the_monitors_user(self, rig):
        pid, file = rig.starter()
        assert rig.try_to_connect(USER) is None
        with rig.try_to_connect(0) as stranger, pytest.raises(ConnectionError):
            stranger.send(f"{pid} {ALWAYS}\n{LINE}".encode())
            stranger.recv(64)
            stranger.send(b"again")
        assert not file.exists() and rig.ask(pid) == 0

    def test_what_a_job_plants_costs_only_that_job(self, rig):
        victim = rig.folder / "victim"
        victim.touch()
        victim.chmod(0o666)

        def of_the_couriers_group(_, file):
            file.touch(0o660)
            os.chown(file, 0, 4242)
            file.chmod(0o660)

        for plant in os.symlink, os.link, lambda _, file: os.mkfifo(file, 0o666), of_the_couriers_group:
            pid, file = rig.starter()
            plant(victim, file)
            assert rig.ask(pid) != 0 and file.stat().st_size == 0
        assert rig.ask(rig.starter()[0]) == 0

    def test_a_call_continues_it_when_it_was_stopped(self, rig):
        rig.courier.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, rig.courier.pid, os.WSTOPPED)
        rig.courier.terminate()
        if call := rig.try_to_connect():
            call.close()
        assert rig.courier.wait(20) == 0

    def test_it_becomes_its_upgrade_when_a_new_monitor_calls(self, rig):
        Path(rig.program).write_text("raise SystemExit(42)")
        if call := rig.try_to_connect():
            call.close()
        assert rig.courier.wait(20) == 42

    def test_code_that_another_user_could_change_is_found(self, rig):
        assert writable_by_others(["/usr/bin/env"]) is None
        assert "writable by everyone" in writable_by_others([rig.program])
        with tempfile.TemporaryDirectory(dir="/run") as name:
            file, link = Path(name, "courier.py"), Path(name, "link")
            file.touch(0o644)
            assert writable_by_others([file]) is None
            link.symlink_to(rig.program)
            assert "writable by everyone" in writable_by_others([link])
            file.chmod(0o664)
            assert "writable by its group" in writable_by_others([file])
            os.chown(name, USER, 0)
            assert f"{name} belongs to user {USER}" in writable_by_others([file])


@as_root
@pytest.mark.node
def test_it_reads_only_the_lines_that_name_the_job_and_its_gpus(rig):
    def ads():
        rig.link.send(b"%d ads\n" % pid)
        return rig.link.recv(courier.LARGEST_REQUEST).split(b"\0")

    pid, file = rig.starter()
    file.with_name(".machine.ad").write_text(
        'AssignedGPUs = "GPU-1"\nNameOfCat = 1\nName = "slot1"\nGPUs = 1'
    )
    file.with_name(".job.ad").write_text('Environment = "KEY=1"\nInteractiveJob = true\nUserLog = "a"\n')
    assert ads() == [b"%d 0" % pid, b'AssignedGPUs = "GPU-1"\nName = "slot1"\n', b"InteractiveJob = true\n"]
    file.with_name(".job.ad").chmod(0o600)
    assert ads() == [b"%d %d" % (pid, errno.EACCES)]
    file.with_name(".machine.ad").unlink()
    file.with_name(".machine.ad").symlink_to(rig.program)
    assert ads() == [b"%d %d" % (pid, errno.ELOOP)]
