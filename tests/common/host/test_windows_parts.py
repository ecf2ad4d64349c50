"""The parts for Windows that are plain Python. tests/windows/ runs the whole under Wine."""

import os
from xml.etree import ElementTree

import pytest

from condor_gpu_monitor.admin.diagnose.windows import check_tasks
from condor_gpu_monitor.cli.main import main
from condor_gpu_monitor.cli.task import read_settings, trim_log
from condor_gpu_monitor.common.errors import UserError
from condor_gpu_monitor.common.host import locks
from condor_gpu_monitor.common.host.windows import places, pumps, scheduler, tasks


def test_a_watched_pipe_gives_all_its_bytes_in_order_and_then_its_end():
    (reading, writing), poll = os.pipe(), pumps.Poll()
    poll.register(reading)
    assert poll.poll(0) == []
    with pytest.raises(BlockingIOError):
        pumps.read(reading, 10)
    sent, received = bytes(range(256)) * 1000, b""
    with open(writing, "wb") as pipe:
        pipe.write(sent)  # more than a pipe holds
    while poll.poll(30_000) and (chunk := pumps.read(reading, 5000)):
        received += chunk
    assert (received, poll.poll(0)) == (sent, [(reading, pumps.READABLE)])
    poll.unregister(reading)
    pumps.close(reading)
    assert poll.poll(0) == []
    with pytest.raises(OSError):
        os.fstat(reading)


def test_a_task_has_no_time_limit_and_is_started_again():
    text = scheduler.definition([r"C:\R&D tools\python.exe", "-m", "<a b>"])
    task = ElementTree.fromstring(text.encode("utf-16"))
    expected = {
        "ExecutionTimeLimit": "PT0S",
        "BootTrigger/{*}Enabled": "true",
        "TimeTrigger/{*}Repetition/{*}Interval": "PT1M",
        "Repetition/{*}Duration": None,
        "MultipleInstancesPolicy": "IgnoreNew",
        "StopIfGoingOnBatteries": "false",
        "UserId": "S-1-5-19",
        "Command": r'"C:\R&D tools\python.exe"',
        "Arguments": '-m "<a b>"',
    }
    assert {name: task.findtext(f".//{{*}}{name}") for name in expected} == expected


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_settings_are_read_as_windows_programs_save_them(tmp_path, encoding):
    text = 'KEY = "C:\\new\\clé.json" \r\n\r\n# A=1\r\nHEADERS=api-key=a#b\r\nEMPTY='
    (tmp_path / "settings.txt").write_bytes(text.encode(encoding))
    expected = {"KEY": "C:\\new\\clé.json", "HEADERS": "api-key=a#b", "EMPTY": ""}
    assert read_settings(tmp_path / "settings.txt") == expected


@pytest.mark.parametrize(
    ("content", "cause"),
    [(b"A=1\r\nset B=secret\r\n", "line 2 of"), (b"#" * 70_000, "at most 64 KiB")],
    ids=["a bad line", "too long"],
)
def test_bad_settings_are_refused_and_not_quoted(tmp_path, content, cause):
    (tmp_path / "settings.txt").write_bytes(content)
    with pytest.raises(UserError, match=cause) as refusal:
        read_settings(tmp_path / "settings.txt")
    assert "secret" not in str(refusal.value)


def test_a_full_log_is_moved_aside_under_its_writer(tmp_path):
    path = tmp_path / "task.log"
    with open(path, "ab", 0) as log:
        for entry in b"a" * 2**20, b"b", b"c":
            log.write(entry)
            trim_log(path)
    assert (path.read_bytes(), (tmp_path / "task.log.old").read_bytes()) == (b"c", b"a" * 2**20 + b"b")


@pytest.fixture
def folders(tmp_path, monkeypatch):
    monkeypatch.setattr(places, "ROOT", str(tmp_path))
    monkeypatch.setattr(places, "TASKS", str(tmp_path))


@pytest.mark.parametrize("act", [tasks.MONITOR.remove, lambda: tasks.MONITOR.register(["python"], ["run"])])
def test_a_task_is_not_forgotten_when_a_change_of_it_is_interrupted(folders, monkeypatch, act):
    def interrupt(name):
        raise KeyboardInterrupt

    monkeypatch.setattr(scheduler, "create", lambda *arguments: None)
    monkeypatch.setattr(scheduler, "end", interrupt)
    open(tasks.MONITOR.file, "w").close()
    with pytest.raises(KeyboardInterrupt):
        act()
    assert tasks.registered() == [tasks.MONITOR]


def test_diagnose_fails_a_registered_task_that_is_not_running(folders):
    assert [finding.fix for finding in check_tasks()] == ["run `condor_gpu_monitor autostart`"]
    for task in tasks.exporter("gcp"), tasks.MONITOR:
        open(task.file, "w").close()
    with open(locks.try_lock(tasks.MONITOR.lock)):
        assert [finding.cause or None for finding in check_tasks()] == [None, "task-down"]


def test_on_linux_autostart_names_the_systemd_unit(capsys):
    assert main(["autostart"]) == 1
    assert "condor_gpu_monitor.service" in capsys.readouterr().err
