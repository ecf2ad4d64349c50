import os
import resource
import signal

import classad2
import pytest

from condor_gpu_monitor.condor import update_ad


@pytest.fixture
def file(tmp_path):
    (tmp_path / "dir_7/htcondor").mkdir(parents=True)
    return tmp_path / "dir_7/htcondor/.update.ad"


def append(file, text):
    update_ad.append(str(file.parents[1]), True, text)


def test_the_file_stays_small_and_keeps_the_startds_lines(file):
    file.write_text('Name = "slot1"\n')
    for number in range(2000):
        append(file, f'GPUsMemoryUsage = {number}\nPadding = "{"x" * 500}"\n')
    ad = classad2.parseOne(file.read_text(), classad2.ParserType.Old)
    assert (ad["Name"], ad["GPUsMemoryUsage"]) == ("slot1", 1999)
    assert file.stat().st_size < 300_000 and os.listdir(file.parent) == [file.name]


@pytest.mark.parametrize("plant", [os.symlink, os.link, lambda victim, file: os.mkfifo(file)])
def test_only_a_plain_file_is_written(file, tmp_path, plant):
    (tmp_path / "victim").write_text("")
    plant(tmp_path / "victim", file)
    with pytest.raises(OSError):
        append(file, "A = 1\n")
    assert (tmp_path / "victim").read_text() == ""


def test_a_folder_that_is_a_link_or_open_to_all_is_not_ours(file, tmp_path):
    assert update_ad.find_folder(["/nowhere", str(tmp_path)], 7, True) == str(tmp_path / "dir_7")
    file.parent.chmod(0o777)
    assert update_ad.find_folder([str(tmp_path)], 7, True) is None
    file.parent.rmdir()
    file.parent.symlink_to(tmp_path)
    assert update_ad.find_folder([str(tmp_path)], 7, True) is None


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
