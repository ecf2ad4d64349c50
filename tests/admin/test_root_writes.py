"""Commands that root runs refuse a link that another user has put in the way of a write."""

import os

import pytest

from tests.support.cache import CHECKOUT
from tests.support.live import command

pytestmark = [pytest.mark.node, pytest.mark.skipif(os.geteuid() != 0, reason="needs root")]

INPUTS = CHECKOUT / "tests/released/inputs"
HISTORY = ["--history-file", INPUTS / "march", "--since", "2026-03-01", "--until", "2026-03-03"]
# FOLDER is a link to a folder of root's, and FILE a link to a file in it.
COMMANDS = {
    "pause": ["pause", "--state-dir", "FOLDER"],
    "resume": ["resume", "--state-dir", "FOLDER"],
    "monitor": ["run", "--standalone", "--state-dir", "FOLDER/state"],
    "page": ["report", "html", *HISTORY, "-o", "FILE"],
    "page in a folder": ["report", "html", *HISTORY, "-o", "FOLDER/paused"],
    "invoices": ["report", "cost", *HISTORY, "--rates", INPUTS / "rates.csv", "--invoice-dir", "FOLDER/new"],
    "recording": ["diagnose", "--record", "FILE"],
    "drop-ins": ["configure", "--config-dir", "FOLDER"],
    "position": ["export", "otlp", "--endpoint", "http://127.0.0.1:9", "--position-file", "FOLDER/paused"],
    "textfile": ["export", "prometheus", "--textfile", "FOLDER/gpu.prom", "--state-dir", INPUTS],
}


@pytest.mark.parametrize("name", COMMANDS)
def test_a_planted_link_is_refused_by_name(tmp_path, name):
    private, shared = tmp_path / "private", tmp_path / "shared"
    private.mkdir(), shared.mkdir(), shared.chmod(0o1777)
    (private / "paused").write_text("root's")
    for link, target in {"FOLDER": private, "FILE": private / "paused"}.items():
        (shared / link).symlink_to(target)
        os.lchown(shared / link, 2001, 2001)
    done = command(
        *(shared / word if str(word).startswith(("FOLDER", "FILE")) else word for word in COMMANDS[name])
    )
    assert done.returncode == 1 and "is a link that another user" in done.stderr, done.stderr
    assert "Traceback" not in done.stderr
    assert {file.name: file.read_text() for file in private.iterdir()} == {"paused": "root's"}
