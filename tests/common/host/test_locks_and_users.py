import os
import pwd

import pytest

from condor_gpu_monitor.common.host import locks, users


def test_a_lock_has_one_holder_until_it_is_closed(tmp_path):
    path = str(tmp_path / "lock")
    assert not locks.is_locked(path)
    held = locks.try_lock(path)
    assert (locks.is_locked(path), locks.try_lock(path), os.stat(path).st_mode & 0o077) == (True, None, 0)
    os.close(held)
    assert not locks.is_locked(path)


def test_a_lock_follows_no_link(tmp_path):
    (tmp_path / "lock").symlink_to(tmp_path / "victim")
    with pytest.raises(OSError):
        locks.try_lock(str(tmp_path / "lock"))
    assert not (tmp_path / "victim").exists()


@pytest.mark.parametrize(("uid", "name"), [(0, "user1"), (3_999_999, "3999999")])
def test_only_root_may_speak_for_the_user_of_sudo(monkeypatch, uid, name):
    monkeypatch.setenv("SUDO_USER", "user1")
    monkeypatch.setattr(os, "getuid", lambda: uid)
    assert users.person() == name


def test_a_users_own_group_counts():
    assert users.is_in_group("root", pwd.getpwnam("root").pw_gid)
    assert not users.is_in_group("root", 3_999_999) and not users.is_in_group("no such user", 0)
