import os
import subprocess
import sys

import pytest

from condor_gpu_monitor.admin.configure import installing
from condor_gpu_monitor.node.startd.config import NodeConfig
from tests.support.cache import CHECKOUT
from tests.support.live import command

MAIN = "99-gpu-monitor.conf"


def configure(folder, *options):
    return command("configure", "--config-dir", folder, *options)


def test_install_is_repeatable_and_remove_takes_only_our_files(tmp_path):
    (tmp_path / "50-site.conf").write_text("use feature : GPUs\n")
    old_mask = os.umask(0o077)
    try:
        assert "condor_reconfig" in configure(tmp_path, "--with", "idle-mark").stdout
    finally:
        os.umask(old_mask)
    file = tmp_path / MAIN
    assert file.stat().st_mode & 0o777 == 0o644
    assert file.read_text() == command("configure", "--print").stdout
    assert f"STARTD.GPU_MONITOR = {os.path.dirname(sys.executable)}/condor_gpu_monitor\n" in file.read_text()

    inode = file.stat().st_ino
    assert "up to date" in configure(tmp_path).stdout and file.stat().st_ino == inode
    assert sorted(os.listdir(tmp_path)) == ["50-site.conf", "99-gpu-monitor-idle-mark.conf", MAIN]
    for _ in range(2):
        assert configure(tmp_path, "--remove").returncode == 0
        assert os.listdir(tmp_path) == ["50-site.conf"]


def test_an_access_point_gets_only_what_it_asks_for(tmp_path):
    configure(tmp_path, "--only", "history")
    assert os.listdir(tmp_path) == ["99-gpu-monitor-history.conf"]
    configure(tmp_path, "--without", "history")
    assert os.listdir(tmp_path) == []


def test_of_several_folders_the_one_with_our_drop_in_is_used(tmp_path, monkeypatch):
    listed = NodeConfig({"LOCAL_CONFIG_DIR": f"{tmp_path}, /site"})
    monkeypatch.setattr(installing, "read_config", lambda _: listed)
    assert installing.default_folder() == "/site"
    (tmp_path / MAIN).touch()
    assert installing.default_folder() == str(tmp_path)


def test_we_configure_nothing_that_runs_in_a_starter():
    ours = command("configure", "--print").stdout.upper()
    assert "GPU_MONITOR" in ours
    assert not [word for word in ("HOOK", "PRECMD", "POSTCMD", "WRAPPER") if word in ours]


def test_print_changes_nothing(tmp_path):
    assert "GPU_MONITOR" in configure(tmp_path, "--print").stdout
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize(
    ("options", "code", "words"),
    [
        ([], 1, "--config-dir"),
        (["--config-dir", os.devnull], 1, "cannot write /dev/null/"),
        (["--with", "nonsense"], 2, "idle-hold"),
        (["--remove", "--with", "history"], 1, "go without"),
        (["--only", "quarantine"], 1, "needs the monitor"),
    ],
)
def test_mistakes_get_their_cause(options, code, words):
    done = command("configure", *options)
    assert done.returncode == code and words in done.stderr and "Traceback" not in done.stderr


@pytest.mark.node
def test_it_installs_from_a_git_url_with_its_files(tmp_path):
    if not (CHECKOUT / ".git").exists():
        pytest.skip("this is no git checkout")
    pip = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-build-isolation", "--no-index"]
    subprocess.run([*pip, "--target", tmp_path, f"git+file://{CHECKOUT}"], check=True, cwd="/")
    program = tmp_path / "bin/condor_gpu_monitor"
    printed = subprocess.check_output(
        [program, "configure", "--print"], env={"PYTHONPATH": tmp_path}, cwd="/", text=True
    )
    assert f"STARTD.GPU_MONITOR = {program}\n" in printed
    assert (tmp_path / "condor_gpu_monitor/config.d" / MAIN).is_file()
    assert (tmp_path / "condor_gpu_monitor/share/gpu_jobs.cpf").is_file()
