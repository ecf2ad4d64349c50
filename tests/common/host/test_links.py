"""What root's writes do with links. Each attempt aims at the file `kept` in a folder of root's."""

import os
import subprocess
import sys

import pytest

from condor_gpu_monitor.common.host import files, locks

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
USER = 54321


def append(path):
    with open(path, "ab", opener=files.open_file) as file:
        file.write(b"new")


def overwrite(path):
    with open(path, "wb", opener=files.open_file) as file:
        file.write(b"new")


FOLLOWERS = {
    "append": append,
    "overwrite": overwrite,
    "save": lambda path: files.save_output(path, b"new"),
    "check": files.checked_path,
}
WRITES = {
    **FOLLOWERS,
    "replace": lambda path: files.replace_file(path, b"new"),
    "remove": files.remove_file,
    "rename": lambda path: files.rename_file(path, f"{path}.old"),
    "folders": lambda path: files.make_folders(f"{path}-a/b"),
    "lock": lambda path: locks.try_lock(f"{path}.lock"),
}


def folder(path, owner=0, mode=0o755):
    path.mkdir()
    os.chown(path, owner, owner)
    path.chmod(mode)
    return path


def link(path, target, owner=USER):
    path.symlink_to(target)
    os.lchown(path, owner, owner)
    return path


@pytest.fixture
def private(tmp_path):
    (folder(tmp_path / "private") / "kept").write_text("old")
    yield tmp_path / "private"
    assert {file.name: file.read_text() for file in (tmp_path / "private").iterdir()} == {"kept": "old"}


SHARED = [(USER, 0o755, USER), (USER, 0o755, 0), (0, 0o1777, USER), (0, 0o775, USER), (0, 0o777, 0)]


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize(("owner", "mode", "author"), SHARED)
def test_a_link_among_the_folders_is_refused(tmp_path, private, write, owner, mode, author):
    planted = link(folder(tmp_path / "shared", owner, mode) / "state", private, author)
    with pytest.raises(PermissionError, match=f"{planted} is a link that another user"):
        WRITES[write](str(planted / "kept"))


@pytest.mark.parametrize("write", FOLLOWERS)
@pytest.mark.parametrize("target", ["kept", "absent"])
def test_a_link_at_the_end_is_refused_even_behind_one_of_roots(tmp_path, private, write, target):
    planted = link(folder(tmp_path / "shared", 0, 0o1777) / "out", private / target)
    with pytest.raises(PermissionError, match=f"{planted} is a link"):
        FOLLOWERS[write](str(link(tmp_path / "own", planted, 0)))


@pytest.mark.parametrize("write", [append, overwrite, files.checked_path, locks.try_lock])
def test_a_hard_link_is_not_used_in_place(tmp_path, private, write):
    os.link(private / "kept", path := folder(tmp_path / "shared", USER) / "out")
    with pytest.raises(PermissionError, match="is a hard link"):
        write(str(path))


@pytest.mark.parametrize("write", FOLLOWERS)
def test_a_fifo_does_not_hang_root(tmp_path, write):
    os.mkfifo(path := folder(tmp_path / "shared", USER) / "out")
    with pytest.raises(PermissionError, match="special file"):
        FOLLOWERS[write](str(path))


def test_a_folder_that_is_swapped_in_the_middle_of_a_write_leads_nowhere(tmp_path, private, monkeypatch):
    state = folder(folder(tmp_path / "shared", USER) / "state", USER)

    def swap(descriptor):
        state.rename(tmp_path / "shared/moved")
        link(state, private)

    monkeypatch.setattr(os, "fsync", swap)
    files.replace_file(str(state / "kept"), b"new", durable=True)
    assert (tmp_path / "shared/moved/kept").read_text() == "new"


@pytest.mark.parametrize(
    ("owner", "mode", "author", "target_owner"),
    [
        (0, 0o755, 0, 0),
        (0, 0o1777, 0, 0),
        (0, 0o755, 0, USER),
        (USER, 0o755, 0, USER),
        (USER, 0o755, USER, USER),
    ],
)
def test_roots_own_links_work_and_a_users_to_that_users_folder(tmp_path, owner, mode, author, target_owner):
    near, far = folder(tmp_path / "near", owner, mode), folder(tmp_path / "far", target_owner)
    files.make_folders(str(link(near / "folder", "../far", author) / "a/b"))
    files.replace_file(str(near / "folder/a/b/one"), b"1")
    files.save_output(str(link(near / "file", far / "two", author)), b"2")
    assert ((far / "a/b/one").read_text(), (far / "two").read_text()) == ("1", "2")
    assert (near / "file").is_symlink()


def test_a_loop_of_links_is_an_error(tmp_path):
    with pytest.raises(OSError, match="Too many levels"):
        files.save_output(str(link(tmp_path / "loop", "loop", 0)), b"")


@pytest.mark.parametrize("path", ["/dev/stdout", "/dev/fd/1"])
def test_standard_output_may_be_a_pipe_or_a_file(tmp_path, path):
    program = f"from condor_gpu_monitor.common.host import files; files.save_output({path!r}, b'page')"
    assert subprocess.check_output([sys.executable, "-c", program]) == b"page"
    (log := folder(tmp_path / "home", USER) / "log").write_text("before ")
    with log.open("a") as file:
        subprocess.run([sys.executable, "-c", program], stdout=file, check=True)
    assert log.read_text() == "before page"
    files.save_output("/dev/null", b"page")
