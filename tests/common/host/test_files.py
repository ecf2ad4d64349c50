import os

import pytest

from condor_gpu_monitor.common.host.files import replace_file


def test_a_second_writer_in_the_middle_of_the_first_spoils_neither(tmp_path, monkeypatch):
    path, seen = tmp_path / "file", []

    def interrupt(descriptor):
        replace_file(str(path), b"second")
        seen.append(path.read_bytes())

    monkeypatch.setattr(os, "fsync", interrupt)
    replace_file(str(path), b"first", durable=True)
    assert (seen, path.read_bytes(), os.listdir(tmp_path)) == ([b"second"], b"first", ["file"])


@pytest.mark.parametrize("error", [OSError(28, "full"), KeyboardInterrupt()])
def test_a_write_that_fails_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch, error):
    def fail(descriptor):
        raise error

    (tmp_path / "file").write_text("old")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(type(error)):
        replace_file(str(tmp_path / "file"), b"new", durable=True)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_an_error_names_the_file_that_was_asked_for(tmp_path):
    """A changing name would make each failure a new problem in the log."""
    with pytest.raises(FileNotFoundError) as raised:
        replace_file(str(tmp_path / "absent/file"), b"")
    assert raised.value.filename == str(tmp_path / "absent/file")


def test_anyone_can_read_it_whatever_the_umask(tmp_path):
    umask = os.umask(0o077)
    try:
        replace_file(str(tmp_path / ("n" * 255)), b"")
    finally:
        os.umask(umask)
    assert [file.stat().st_mode & 0o777 for file in tmp_path.iterdir()] == [0o644]
