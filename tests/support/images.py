"""Debian root folders with HTCondor in them, and overlay layers that add our wheel."""

import configparser
import hashlib
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.support.cache import CACHE, CHECKOUT, cached, digest

MIRROR = os.environ.get("DEBIAN_MIRROR", "http://deb.debian.org/debian")
PACKAGES = "python3-venv procps iproute2 tzdata"
_SUITES_WITHOUT_CONDOR = ("bookworm",)
RELEASED = "25f1000"  # the latest release, from which the tests upgrade
VENV = "/opt/condor_gpu_monitor"
USERS = {"user1": 2001, "user2": 2002}
PATH = f"{VENV}/bin:/sim/bin:/usr/local/bin:/usr/sbin:/usr/bin"


def _run(*command, **options):
    done = subprocess.run(command, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, **options)
    if done.returncode:
        raise RuntimeError(f"{shlex.join(map(str, command))} failed:\n{done.stdout[-4000:]}")
    return done.stdout


def _run_inside(root, script, before=":"):
    """Run `script` in `root`, with mounts that end with it."""
    mounts = f"{before} && mount -t proc proc {root}/proc && mount --rbind /dev {root}/dev"
    command = f"{mounts} && chroot {root} sh -ec {shlex.quote(script)}"
    return _run(
        "unshare",
        "-mpf",
        "sh",
        "-c",
        command,
        env={"PATH": PATH + ":/sbin:/bin", "DEBIAN_FRONTEND": "noninteractive"},
    )


def debian(suite):
    def build(root):
        print(f"Building Debian {suite} in {CACHE}", file=sys.stderr)
        # Older debootstraps have no script for newer suites.
        _run(
            "unshare",
            "-m",
            "debootstrap",
            "--variant=minbase",
            suite,
            root,
            MIRROR,
            "/usr/share/debootstrap/scripts/sid",
        )
        (root / "usr/sbin/policy-rc.d").write_text("#!/bin/sh\nexit 101\n")
        (root / "usr/sbin/policy-rc.d").chmod(0o755)
        # An unfinished image is thrown away, so nothing need wait for the disk.
        (root / "etc/dpkg/dpkg.cfg.d/unsafe-io").write_text("force-unsafe-io\n")
        users = "".join(f"useradd -m -u {uid} {name}; " for name, uid in USERS.items())
        condor = (
            "useradd -r condor"
            if suite in _SUITES_WITHOUT_CONDOR
            else "apt-get install -y --no-install-recommends condor"
        )
        install = f"apt-get install -y --no-install-recommends {PACKAGES}"
        _run_inside(root, f"{install}; {condor}; apt-get clean; {users}")

    return cached(f"debian-{suite}", build)


def layer(name, below, script, files=()):
    """An overlay layer with what `script` changes in the layers `below`. It finds `files` in /mnt."""

    def build(upper):
        with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
            for folder in "root", "work", "files":
                Path(scratch, folder).mkdir()
            for file in files() if callable(files) else files:
                shutil.copy(file, Path(scratch, "files"))
            options = f"lowerdir={':'.join(map(str, below))},upperdir={upper},workdir={scratch}/work"
            mounts = f"mount -t overlay overlay -o {options} {scratch}/root"
            _run_inside(
                f"{scratch}/root", script, f"{mounts} && mount --bind {scratch}/files {scratch}/root/mnt"
            )

    return cached(name, build)


def released_tree(commit=RELEASED):
    """The files of a released commit, from git's history."""

    def build(folder):
        git = ["git", "-c", f"safe.directory={CHECKOUT}", "-C", CHECKOUT]
        _run(*git, "archive", "--output", folder / "tree.tar", commit)
        _run("tar", "-xf", "tree.tar", cwd=folder)

    return cached(f"tree-{commit}", build)


def _package_files(tree):
    files = (*tree.glob("condor_gpu_monitor/**/*"), *tree.glob("config.d/*"), tree / "setup.cfg")
    return [file for file in files if file.is_file() and "__pycache__" not in file.parts]


def wheel(tree=CHECKOUT):
    """Our wheel, by default from the checkout as it is now."""

    def build(folder):
        with tempfile.TemporaryDirectory() as copy:
            for name in "setup.cfg", "pyproject.toml", "README.md", "LICENSE":
                shutil.copy(tree / name, copy)
            for name in "condor_gpu_monitor", "config.d":
                ignored = shutil.ignore_patterns("__pycache__")
                shutil.copytree(tree / name, Path(copy, name), symlinks=True, ignore=ignored)
            _run(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", folder, copy)

    for stale in CACHE.glob("wheel-*"):
        if stale.stat().st_mtime < time.time() - 86400:
            shutil.rmtree(stale) if stale.is_dir() else stale.unlink()
    return next(cached(f"wheel-{digest(_package_files(tree))}", build).glob("*.whl"))


def _requirements():
    """A name for what an install pulls in, so that no other change of setup.cfg rebuilds a layer."""
    setup = configparser.ConfigParser()
    setup.read(CHECKOUT / "setup.cfg")
    return hashlib.sha256(setup["options"]["install_requires"].encode()).hexdigest()[:12]


def installed(suite, released=False):
    """The layers, topmost first, of a machine with our wheel installed, or with the released one."""
    root, ours = debian(suite), wheel(released_tree() if released else CHECKOUT)
    version = next(root.glob("usr/bin/python3.*[0-9]")).name.removeprefix("python")
    requirements = _requirements()

    def download(folder):
        target = ["--only-binary", ":all:", "--python-version", version]
        _run(sys.executable, "-m", "pip", "download", *target, "--dest", folder, wheel())

    def dependency_wheels():
        return cached(f"downloads-{version}-{requirements}", download).glob("*.whl")

    install = f"{VENV}/bin/pip install --no-index --find-links /mnt"
    script = f"python3 -m venv --system-site-packages {VENV}; {install} condor_gpu_monitor; "
    script += f"{VENV}/bin/pip uninstall -y condor_gpu_monitor"
    below = [layer(f"dependencies-{suite}-{requirements}", [root], script, dependency_wheels), root]
    return [
        layer(f"{ours.parent.name}-{suite}", below, f"{install} --no-deps condor_gpu_monitor", [ours]),
        *below,
    ]


def _with_packages(suite, name, packages, then):
    *ours, root = installed(suite)
    install = f"apt-get install -y --no-install-recommends {packages}; {then}"
    return [*ours, layer(f"{name}-{suite}", [root], install), root]


def with_docker(suite):
    return _with_packages(suite, "docker", "docker.io docker-cli", "usermod -aG docker condor")


def with_ssh(suite):
    return _with_packages(suite, "ssh", "openssh-server openssh-client", "mkdir -p /run/sshd")


def with_mail(suite):
    return _with_packages(suite, "mail", "msmtp-mta python3-aiosmtpd", ":")


def _build_all(suite):
    with_docker(suite)
    installed(suite, released=True)
    if suite == "forky":
        with_ssh(suite)
        with_mail(suite)


if __name__ == "__main__":
    # Built ahead, so that no test's timing suffers from it. The bare images need no virtual environment.
    with ThreadPoolExecutor() as threads:
        list(threads.map(debian if sys.argv[1:] == ["bare"] else _build_all, ["trixie", "forky"]))
