import os
import time

import pytest

from condor_gpu_monitor.node.startd.start_log import StartLog

NEW = "{0}{1}: New dSlot allocated\n{0}{1}: \tCpus: 1.00, Memory: 128, Disk: 0.13%, GPUs: {2}\n"
TIME = "12/26/26 10:09:07 "


@pytest.fixture
def file(tmp_path):
    (tmp_path / "StartLog").touch()
    return tmp_path / "StartLog"


def add(file, text):
    with file.open("a") as log:
        log.write(text)


@pytest.mark.parametrize("head", [TIME, "1798279747 ", "12/26/26 10:09:07.123 (pid:5) (D_ALWAYS) "])
def test_a_name_has_what_its_latest_slot_was_given(file, head):
    log = StartLog(str(file))
    for gpus in 0, 2, 0, "1, Licenses: 0":
        add(file, NEW.format(head, "slot1_1", gpus))
        assert (log.has_gpus("slot1_1", time.time()), log.has_gpus("slot1_10", time.time())) == (
            gpus != 0,
            None,
        )


def test_half_a_line_or_a_line_in_another_form_says_nothing(file):
    log = StartLog(str(file))
    add(file, NEW.format(TIME, "slot1_1", 0))
    add(file, f"{TIME}slot1_1: New dSlot allocated\n{TIME}slot1_1: \tCpus: 1, GPUs: 0")
    assert log.has_gpus("slot1_1", time.time()) is None
    add(file, f".5\n{TIME}slot1_2: Remote owner is x slot1_1: \tCpus: 1, GPUs: 0\n")
    assert log.has_gpus("slot1_1", time.time()) is None


@pytest.mark.parametrize("gap", ["rotated", "flooded", "removed"])
def test_all_is_forgotten_where_lines_may_have_been_missed(file, gap):
    log = StartLog(str(file))
    add(file, NEW.format(TIME, "slot1_1", 0))
    assert log.has_gpus("slot1_1", time.time()) is False
    add(file, NEW.format(TIME, "slot1_1", 1) + "noise\n" * 100_000)
    if gap != "flooded":
        file.rename(f"{file}.old")
    if gap == "rotated":
        file.touch()
    assert log.has_gpus("slot1_1", time.time()) is None


def test_a_query_speaks_for_dynamic_slots_only_while_the_log_can_correct_it(file):
    log = StartLog(str(file))
    log.note_without_gpus(["slot2"], ["slot1_1"])
    assert (log.has_gpus("slot2", time.time()), log.has_gpus("slot1_1", time.time())) == (False, None)
    add(file, NEW.format(TIME, "slot1_2", 1))
    log.note_without_gpus([], ["slot1_1", "slot1_2"])
    assert (log.has_gpus("slot1_1", time.time()), log.has_gpus("slot1_2", time.time())) == (False, True)


@pytest.mark.parametrize("age", [60, -3600])
def test_a_file_to_which_the_startd_no_longer_logs_says_nothing(file, age):
    add(file, NEW.format(TIME, "slot1_1", 0))
    os.utime(file, (time.time() - age,) * 2)
    log = StartLog(str(file))
    log.note_without_gpus(["slot2"], ["slot1_2"])
    assert [log.has_gpus(slot, time.time()) for slot in ("slot1_1", "slot1_2", "slot2")] == [
        None,
        None,
        False,
    ]
