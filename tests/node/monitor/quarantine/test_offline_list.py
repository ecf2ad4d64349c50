"""The file that the startd includes, and the check before a reconfig."""

import classad2
import pytest

from condor_gpu_monitor import courier
from condor_gpu_monitor.node.monitor.quarantine.offline_list import as_request, from_knob, plain_detail
from condor_gpu_monitor.node.monitor.quarantine.reconfig_check import unchecked_edits

ENTRY = {"condor_ids": ["MIG-1", "MIG-2"], "cause": "xid", "detail": "Xid 119 (GSP)", "since": 1700000000}


@pytest.fixture
def startds(monkeypatch):
    running = {10, 20}
    monkeypatch.setattr(courier, "_is_daemon", lambda pid, *_: pid in running)
    return running


def test_each_running_startd_keeps_its_own_list(tmp_path, startds):
    file = tmp_path / "run/offline.conf"
    courier.set_offline(str(file), 10, as_request([ENTRY]), reconfig=False)
    courier.set_offline(str(file), 20, "", reconfig=False)
    assert "\nGPU_MONITOR_OFFLINE_10 = MIG-1 MIG-2\n" in file.read_text()
    assert from_knob(file.read_text()) == [ENTRY]
    startds.remove(10)
    courier.set_offline(str(file), 20, "", reconfig=False)
    assert "MIG" not in file.read_text()
    with pytest.raises(ProcessLookupError):
        courier.set_offline(str(file), 10, "", reconfig=False)


@pytest.mark.parametrize("text", ["$(LOG)", 'a"b', "a\\", "a\nSTART = false", "a\tb", "é"])
def test_only_plain_text_reaches_the_configuration(tmp_path, startds, text):
    file = tmp_path / "offline.conf"
    for change in {"condor_ids": [text]}, {"cause": text}, {"detail": text}, {"since": text}:
        with pytest.raises((OSError, ValueError)):
            courier.set_offline(str(file), 10, as_request([{**ENTRY, **change}]), reconfig=False)
    assert not file.exists()


@pytest.mark.parametrize("name", ["", "$(START) $ENV(X)", 'a"; Since = 2 ] # \\', "é\n\0\udcff", "x" * 999])
def test_a_users_text_stays_text_in_the_knob(tmp_path, startds, name):
    ids = [f"MIG-{number:036}" for number in range(14)]
    entries = [{"condor_ids": ids, "cause": "stale-context", "detail": plain_detail(name), "since": 1}]
    courier.set_offline(str(tmp_path / "file"), 10, as_request(entries), reconfig=False)
    knob = (tmp_path / "file").read_text().partition("CAUSES_10 = ")[2].strip()
    assert from_knob(knob) == entries and not set(knob) & set("$\\\n#")
    ads = classad2.ExprTree(knob).eval()
    assert ",".join(ad["Ids"] for ad in ads) == ",".join(ids) and ads[0]["Detail"] == plain_detail(name)


@pytest.mark.parametrize(
    ("line", "blocks"),
    [
        ("UPDATE_INTERVAL = 5 minutes", True),
        ("STARTD.UPDATE_INTERVAL = 5 minutes", True),
        ("SCHEDD.UPDATE_INTERVAL = 5 minutes", False),
        ("UPDATE_INTERVAL = 60", False),
        ("START = Memory > 5", False),
        ("GPU_MONITOR_QUARANTINE_STALE_PERCENT = 50%", False),
    ],
)
def test_an_unloaded_edit_blocks_a_reconfig_unless_it_is_known_to_be_safe(tmp_path, line, blocks):
    file = tmp_path / "site.conf"
    file.touch()
    loaded = f"# from {file}\nNUM_CPUS = 4 * 2\n"
    edits = unchecked_edits(loaded, f"{loaded}{line}\n", "", loaded_at=0)
    assert edits == [f"UPDATE_INTERVAL in {file}"] * blocks
