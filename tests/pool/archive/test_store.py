"""Nothing in the archive is lost or counted twice, whatever befalls an update or a file."""

import os
import shutil
import signal
import subprocess
import sys
from contextlib import closing

import pytest

from condor_gpu_monitor.pool.allocation.database import temporary_database
from condor_gpu_monitor.pool.archive import store
from tests.pool.reports.ads import job, restarted

FINAL, EPOCHS = restarted(job(1), job(1, at=2, hours=2))
BEFORE, ADDED = [EPOCHS[0], job(2, at=1, hours=4)], [FINAL, job(3, at=800, hours=8)]
HOURS_BEFORE, HOURS_AFTER = 1 + 4, 3 + 4 + 8
UPDATE = "archive", "update", "--archive", "archive", "--history-file", "added"
# It runs the command, and dies at the numbered call that changes the disk.
KILLED = """
import os, sys
from condor_gpu_monitor.cli.main import main
left = int(sys.argv[1])
def dying(call):
    def wrapper(*arguments, **options):
        global left
        left -= 1
        if left < 0:
            os.kill(os.getpid(), 9)
        return call(*arguments, **options)
    return wrapper
os.replace, os.unlink, os.fsync = map(dying, (os.replace, os.unlink, os.fsync))
sys.exit(main(sys.argv[2:]))
"""


def hours(report):
    return report("usage").json[0]["GPUHoursAllocated"]


def stored_files(folder):
    return {str(file.relative_to(folder)) for file in folder.glob("*/*")}


@pytest.mark.node
def test_a_kill_at_any_step_leaves_the_update_whole_or_undone(command, load, report):
    load(BEFORE)
    command.file(ADDED, "added")
    archive, seen = command.folder / "archive", []
    shutil.copytree(archive, "saved")
    for step in range(100):
        code = subprocess.run(
            [sys.executable, "-c", KILLED, str(step), *UPDATE], capture_output=True
        ).returncode
        seen.append(hours(report))
        assert command(*UPDATE).code == 0 and hours(report) == HOURS_AFTER
        parts = store.read_manifest("archive").parts
        assert stored_files(archive) == {part.file(table) for part in parts for table in part.checksums}
        if code != -signal.SIGKILL:
            break
        shutil.rmtree(archive)
        shutil.copytree("saved", archive)
    assert seen == sorted(seen) and set(seen) == {HOURS_BEFORE, HOURS_AFTER} and seen.count(HOURS_AFTER) > 1


@pytest.mark.node
@pytest.mark.skipif(os.geteuid() != 0, reason="it mounts a small disk")
def test_a_full_disk_loses_nothing(command, load, report):
    archive = command.folder / "archive"
    archive.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=400k", "tmpfs", archive], check=True)
    try:
        load(BEFORE)
        before = stored_files(archive)
        (archive / "filler").write_bytes(bytes(shutil.disk_usage(archive).free - 16384))
        failed = load(ADDED)
        assert failed.code == 1 and "No space left on device" in failed.err
        assert hours(report) == HOURS_BEFORE and stored_files(archive) == before
        (archive / "filler").unlink()
        assert load(ADDED).code == 0 and hours(report) == HOURS_AFTER
    finally:
        subprocess.run(["umount", "--lazy", archive], check=True)


def test_a_second_update_is_refused_and_a_reader_neither_waits_nor_blocks(load, report):
    load(BEFORE)
    with store.writing("archive"):
        assert "another update" in load(ADDED).err and hours(report) == HOURS_BEFORE
    with temporary_database() as database, closing(store.Archive("archive", database)) as reader:
        assert load(ADDED).code == 0
        runs = reader.scan("runs", reader.parts("runs"))
        assert database.rows(f"SELECT sum(run_seconds) / 3600 FROM {runs}") == [(HOURS_BEFORE,)]


def test_a_damaged_file_is_named_and_can_be_given_up(command, load, report):
    def damage(table):
        (file,) = (command.folder / "archive" / table).iterdir()
        file.write_bytes(file.read_bytes().replace(b"user1", b"user2", 1))
        return f"{table}/{file.name}"

    def archive(*words):
        return command("archive", *words, "--archive", "archive")

    ads = [job(1), job(2, at=1, hours=4)]
    load(ads)
    name = damage("runs")
    assert f"{name} is damaged" in report("usage").err and archive("status").code == 1
    assert "nothing is lost" in archive("discard", name).out and hours(report) == 5

    with store.writing("archive") as opened:
        opened.manifest.state["https://localhost:9200/jobs"] = {"after": 1}
        opened.commit()
    name = damage("ads")
    assert f"{name} is damaged" in load(ads).err
    assert "gap from 2026-03-01 00:00 UTC to 2026-03-01 05:00" in archive("discard", name).out
    assert "PARTIAL" in report("usage").err and not store.read_manifest("archive").state
    load(ads)
    assert hours(report) == 5 and "PARTIAL" not in report("usage").err


def test_an_archive_without_a_sound_manifest_is_left_alone(command, load, report):
    load(BEFORE)
    manifest, files = command.folder / "archive/manifest.json", stored_files(command.folder / "archive")
    text = manifest.read_text()
    for content, cause in (
        (text[:50], "is damaged"),
        (text.replace('"format":1', '"format":2'), "newer release"),
    ):
        manifest.write_text(content)
        assert cause in load(ADDED).err and cause in report("usage").err
    manifest.unlink()
    assert "no manifest.json" in load(ADDED).err and stored_files(command.folder / "archive") == files
