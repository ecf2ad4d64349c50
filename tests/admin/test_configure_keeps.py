"""An upgrade or a removal keeps a site's history, its policies and its own lines."""

import argparse
import json
import os
import re

import pytest

from condor_gpu_monitor.admin.configure import checks, drop_ins, installing
from condor_gpu_monitor.cli.admin import configure as command
from condor_gpu_monitor.common.attributes import declared
from condor_gpu_monitor.node.startd.config import NodeConfig
from condor_gpu_monitor.node.startd.tools import ToolMissing
from tests.support.cache import CHECKOUT

MAIN = "99-gpu-monitor.conf"
# What 25f1000 printed for `configure --print`, with every optional drop-in.
PRINTED = (CHECKOUT / "tests/released/inputs/drop-ins.conf").read_text()
NAMES = "monitor", "history", "idle-hold", "idle-mark", "leases", "quarantine"
RELEASED = dict(zip(NAMES, re.split(r"(?=# Written by)", PRINTED)[1:]))


@pytest.fixture
def configure(tmp_path, monkeypatch, capsys):
    def no_htcondor(_):
        raise ToolMissing("no HTCondor")

    monkeypatch.setattr(installing, "read_config", no_htcondor)
    parser = argparse.ArgumentParser()
    command.add_arguments(parser)

    def run(*options):
        assert command.run(parser.parse_args(["--config-dir", str(tmp_path), *options])) == 0
        return "".join(capsys.readouterr())

    return run


def contents(folder):
    return {file.name: file.read_text() for file in folder.iterdir()}


def todays(*names):
    return "\n".join(map(drop_ins.render, names))


def test_each_released_drop_in_is_replaced_whole(tmp_path, configure):
    for name, text in RELEASED.items():
        (tmp_path / drop_ins.file_name(name)).write_text(text)
    configure()
    assert contents(tmp_path) == {drop_ins.file_name(name): todays(name) for name in NAMES}


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
@pytest.mark.parametrize("names", [NAMES, ("monitor", "quarantine", "idle-mark"), ("monitor", "idle-hold")])
def test_an_upgrade_keeps_every_drop_in_of_a_printed_file(tmp_path, configure, names, line_end):
    (tmp_path / MAIN).write_bytes("".join(map(RELEASED.get, names)).replace("\n", line_end).encode())
    configure()
    assert contents(tmp_path) == {MAIN: todays(*names)}
    assert "is up to date" in configure()


def test_a_printed_file_of_another_name_is_renewed_and_gets_no_twin(tmp_path, configure):
    (tmp_path / "60-site.conf").write_text("A = 1\n" + RELEASED["idle-hold"] + "B = 2\n")
    (tmp_path / "70-site.conf").write_text("HISTORY_HELPER_MAX_HISTORY = 2000000000\n")
    configure("--with", "idle-hold")
    assert contents(tmp_path) == {
        "60-site.conf": f"A = 1\n\n{todays('idle-hold')}\nB = 2\n",
        "70-site.conf": "HISTORY_HELPER_MAX_HISTORY = 2000000000\n",
        MAIN: todays("monitor"),
    }
    assert "60-site.conf still has idle-hold" in configure("--remove")


def test_an_edited_limit_still_has_the_last_word(tmp_path, configure):
    file = tmp_path / "99-gpu-monitor-history.conf"
    edited = "MAX_HISTORY_ROTATIONS = 500"
    file.write_text(re.sub("MAX_HISTORY_ROTATIONS = .*", edited, RELEASED["history"]))
    assert edited in configure("--renew")
    assert contents(tmp_path) == {file.name: f"{todays('history')}\n{edited}\n"}


@pytest.mark.parametrize("in_one_file", [True, False])
def test_removal_keeps_history_and_leases_until_they_are_named(tmp_path, configure, in_one_file):
    if in_one_file:
        (tmp_path / MAIN).write_text(PRINTED)
    else:
        configure(*(f"--with={name}" for name in NAMES[1:]))
    said = configure("--remove")
    assert "end at the reconfig: idle-hold, idle-mark, quarantine" in said and "--without history" in said
    left = "".join(contents(tmp_path).values())
    assert "MAX_HISTORY_ROTATIONS" in left and "GPU_LEASES_ALLOW" in left
    assert not re.search("GPU_ACCOUNTING|WANT_HOLD|OFFLINE", left)

    assert "any job may take a leased GPU" in configure("--remove", "--without", "leases")
    assert os.listdir(tmp_path) == ["99-gpu-monitor-history.conf"]
    assert "the schedd deletes old history" in configure("--without", "history")
    assert os.listdir(tmp_path) == []


def test_removal_keeps_a_sites_own_lines(tmp_path, configure):
    (tmp_path / MAIN).write_text(RELEASED["monitor"] + "MAX_HISTORY_ROTATIONS = 500\n")
    configure("--remove")
    assert contents(tmp_path) == {"99-gpu-monitor-site.conf": "MAX_HISTORY_ROTATIONS = 500\n"}


def test_history_alone_says_nothing_of_the_quarantine(tmp_path, configure):
    configure("--with", "quarantine")
    assert "quarantine" not in configure("--only", "history").replace(str(tmp_path), "")


@pytest.mark.parametrize("knob", ["START", "SLOT_TYPE_1_START", "CLAIM_WORKLIFE"])
def test_a_later_file_that_leaves_out_the_leases_is_named(monkeypatch, knob):
    knobs = {"GPU_LEASES_ALLOW": "x", "START": "GPUsLeaseRefuses", "CLAIM_WORKLIFE": "GPUsLeaseClosesClaim"}
    knobs[knob] = "600"
    monkeypatch.setattr(checks, "read_config", lambda _: NodeConfig(knobs))
    monkeypatch.setattr(checks, "run_tool", lambda command: knobs[command[-1]])
    assert [it.split()[0] for it in checks.warnings(True) if "leases" in it] == [knob]


def test_adstash_is_given_every_field_that_we_write(configure):
    def names(fields):
        return {name for it, field in fields.items() for name in (it, *names(field.get("properties", {})))}

    written = {it.name for group in (declared.JOB_ATTRIBUTES, *declared.MEMBERS.values()) for it in group}
    assert names(json.loads(configure("--show", "adstash-fields.json"))) == written
