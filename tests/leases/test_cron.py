"""`lease apply` and `lease export`. Users who are no operators ask for real in pool/test_leases.py."""

import os
import time

import pytest

from condor_gpu_monitor.common.host.users import user_name
from condor_gpu_monitor.leases.copies import as_bytes, read_copy
from condor_gpu_monitor.leases.requests import LeaseRequest, file_request
from tests.pool.reports.ads import DAY
from tests.released import transcripts

ME = user_name(os.getuid())


@pytest.fixture
def folder(command):
    """Lease 1 is ours, began 50 days ago and ends tomorrow. Lease 2 is another's."""
    now = int(time.time())
    command.lease(ME, "CUDA0", now - 50 * DAY, now + DAY)
    command.lease("other", "CUDA1", now, now + DAY)
    assert command("lease", "apply") == (0, "", "")
    assert (command.folder / "lease-requests").stat().st_mode & 0o7777 == 0o1777
    return command.folder / "lease-requests"


def expiries(command):
    return [row["Expires"] for row in command("lease", "list", "--json").json]


@pytest.mark.parametrize(
    ("days", "limits", "action", "detail"),
    [
        (5, [], "renew", "it ends at"),
        (5, ["--max-ahead", "4d"], "refuse", "more than the site's 4d"),
        (11, [], "refuse", "longer than the site's 60d"),
        (11, ["--max-length", "90d"], "renew", "it ends at"),
    ],
)
def test_a_renewal_is_applied_within_the_limits_and_logged(command, folder, days, limits, action, detail):
    before, wanted = expiries(command), int(time.time()) + days * DAY
    file_request(str(folder), LeaseRequest(1, wanted, "a rebuttal"))
    (outcome,) = command("lease", "apply", "--json", *limits).json
    assert (outcome["By"], outcome["Action"]) == (ME, action) and detail in outcome["Detail"]
    assert expiries(command) == [wanted if action == "renew" else before[0], before[1]]
    assert command("lease", "log", 1, "--json").json[-1]["Action"] == action
    assert not os.listdir(folder)


def test_only_a_plain_file_of_the_holders_releases_a_lease(command, folder):
    release = '{"lease": %d, "expires": null, "reason": null}'
    (folder / "others.request").write_text(release % 2)
    (folder / "junk.request").write_bytes(b"\xff[" * 99999)
    (folder / "open.request").write_text(release % 1)
    (folder / "open.request").chmod(0o666)
    elsewhere = command.folder / command.file(release % 1, "elsewhere")
    (folder / "link.request").symlink_to(elsewhere)
    os.link(elsewhere, folder / "hard.request")
    os.mkfifo(folder / "pipe.request")
    assert [it["Action"] for it in command("lease", "apply", "--json").json] == ["refuse"] * 6
    assert len(expiries(command)) == 2 and not os.listdir(folder) and elsewhere.exists()

    file_request(str(folder), LeaseRequest(1, None, None))
    assert "Released lease 1" in command("lease", "apply").out
    assert len(expiries(command)) == 1


def test_a_folder_that_is_not_sticky_is_refused(command, folder):
    folder.chmod(0o777)
    assert "chmod 1777" in command("lease", "apply").err


def test_an_export_has_the_current_leases_and_changes_only_with_them(command, folder):
    def export():
        assert command("lease", "export", "copy.json") == (0, "", "")
        owners = [lease.owner for lease in read_copy("copy.json", time.time()).leases]
        return owners, os.stat("copy.json").st_ino

    first = export()
    assert export() == first and first[0] == [ME, "other"]
    command("lease", "release", 1)
    assert export()[0] == ["other"]


def test_an_export_destroys_nothing(command):
    assert "does not exist" in command("lease", "export", "copy.json").err
    command.lease("user1", "CUDA0", "now", "1d")
    assert "not overwritten" in command("lease", "export", "leases.db").err
    command("lease", "export", "copy.json")
    assert "name the database itself" in command("lease", "release", 1, "--leases", "copy.json").err
    assert len(expiries(command)) == 1


def test_apply_makes_no_database_that_would_pass_for_one_without_leases(command, folder):
    os.unlink("leases.db")
    assert command("lease", "apply", "--json").json == [] and not os.path.exists("leases.db")


def test_an_export_of_format_1_from_a_release_opens_whole():
    path = transcripts.HERE / "inputs/leases.json"
    copy = read_copy(str(path), transcripts.NOW)
    assert [(it.owner, it.gpus_in_words) for it in copy.leases] == [
        ("the vision lab", "CUDA0, CUDA1"),
        ("user1,user2", "any 2 A100 MIG 1g.10gb"),
    ]
    assert as_bytes(copy) == path.read_bytes()
