import os
import resource
import signal

import pytest

from condor_gpu_monitor.node.startd import update_ad


@pytest.fixture
def file(tmp_path):
    (tmp_path / "dir_7/htcondor").mkdir(parents=True)
    return tmp_path / "dir_7/htcondor/.update.ad"


def append(file, text, create=True):
    update_ad.append(["/nowhere", str(file.parents[2])], 7, True, text, create)


def test_the_file_is_made_only_on_request_and_stops_at_a_mebibyte(file):
    with pytest.raises(FileNotFoundError):
        append(file, "A = 1\n", create=False)
    append(file, "A = 1\n" * 170_000)
    with pytest.raises(OSError, match="too large"):
        append(file, "A = 2\n" * 10_000)
    assert file.read_text() == "A = 1\n" * 170_000 and os.listdir(file.parent) == [file.name]


@pytest.mark.parametrize("plant", [os.symlink, os.link, lambda victim, file: os.mkfifo(file)])
def test_only_a_plain_file_is_written(file, tmp_path, plant):
    (tmp_path / "victim").write_text("")
    plant(tmp_path / "victim", file)
    with pytest.raises(OSError):
        append(file, "A = 1\n")
    assert (tmp_path / "victim").read_text() == ""


@pytest.mark.parametrize("flaw", ["open to all", "a link", "made by a job with flat scratch"])
def test_a_folder_that_is_not_ours_is_left_alone(file, tmp_path, flaw):
    if flaw == "open to all":
        file.parent.chmod(0o777)
    elif flaw == "a link":
        file.parent.rmdir()
        file.parent.symlink_to(tmp_path)
    else:
        (file.parents[1] / ".job.ad").touch()
    with pytest.raises(OSError):
        append(file, "A = 1\n")
    assert not file.exists()


def test_a_full_disk_leaves_no_half_number(file):
    append(file, "GPUsMemoryUsage = 100\n")
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (file.stat().st_size + len("GPUsMemoryUsage = 81"), limits[1]))
    try:
        with pytest.raises(OSError):
            append(file, "GPUsMemoryUsage = 8192\n")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert file.read_text() == "GPUsMemoryUsage = 100\n"
