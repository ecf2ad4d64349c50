"""The debs and the rpms, and the machines on which they are tried. None has a virtual environment of ours."""

import hashlib
import os
import re
import shutil
import tarfile
import tempfile
import time
from pathlib import Path

from condor_gpu_monitor import __version__
from tests.support import images
from tests.support.cache import CACHE, CHECKOUT, cached, digest
from tests.support.pool import Pool

NODE, REPORTS = "condor-gpu-monitor", "condor-gpu-monitor-reports"
NEXT_VERSION = f"{__version__}.1"
_SOURCES = "condor_gpu_monitor", "config.d", "docs", "packaging", "setup.cfg", "LICENSE", "CHANGELOG.md"
# Where EL8 has HTCondor's bindings.
EL8_SITE = "/usr/lib64/python3.6/site-packages"


def _built(name, build):
    for stale in CACHE.glob("packages-*"):
        if stale.is_dir() and stale.stat().st_mtime < time.time() - 86400:
            shutil.rmtree(stale)
    paths = (path for source in _SOURCES for path in (CHECKOUT / source, *(CHECKOUT / source).rglob("*")))
    files = [path for path in paths if path.is_file() and "__pycache__" not in path.parts]
    return cached(f"packages-{name}-{digest(files)}", build)


def dist():
    """What `make packages` writes."""
    return _built("dist", lambda folder: images._run("make", "-C", CHECKOUT, "packages", f"DIST={folder}"))


def _both(folder, kind):
    return sorted(folder.glob(f"*.{kind}"), key=lambda file: REPORTS in file.name)


def packages(kind):
    """The node's package and the reports'."""
    return _both(dist(), kind)


def next_packages(kind):
    """The two packages of a later version, from a checkout that its group may write."""

    def build(folder):
        with tempfile.TemporaryDirectory() as copy:
            images._run("cp", "-a", *(CHECKOUT / name for name in _SOURCES), copy)
            images._run("chmod", "-R", "g+w,o-rx", copy)
            version = Path(copy, "condor_gpu_monitor/__init__.py")
            version.write_text(version.read_text().replace(__version__, NEXT_VERSION))
            command = CHECKOUT / ".venv-packages/bin/python", "packaging/make_packages.py"
            images._run(*command, folder, cwd=copy, env={**os.environ, "PYTHONPATH": copy}, umask=0o077)

    dist()
    return _both(_built("next", build), kind)


def released_package(kind):
    """The one package of the latest release, built as that release's README says."""

    def build(folder):
        with tempfile.TemporaryDirectory() as copy:
            images._run("tar", "-xf", images.released_tree() / "tree.tar", "-C", copy)
            images._run(
                "make", "-C", copy, "packages", f"DIST={folder}", env={**os.environ, "PYTHONPATH": copy}
            )

    return next(cached(f"released-packages-{images.RELEASED}", build).glob(f"*.{kind}"))


def _short(text):
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def _with(suite, name, wanted):
    root, script = images.debian(suite), f"apt-get install -y --no-install-recommends {wanted}"
    return [images.layer(f"{name}-{suite}-{_short(wanted)}", [root], script), root]


def debian(suite):
    return [images.debian(suite)]


def debian_with_tools():
    return _with("trixie", "tools", "binutils lintian rpm rpmlint man-db systemd zsh")


def debian_for_the_release(suite):
    """With the released deb's dependencies, since a pool has no network."""
    field = images._run("dpkg-deb", "--field", released_package("deb"), "Depends")
    return _with(suite, "depends", " ".join(re.findall(r"python3-[\w-]+", field)))


def _python(version):
    """A tar file of a Python that works in /opt/python3.N."""

    def pack(folder):
        python = images._run(CHECKOUT / "tests/find_python.sh", version).splitlines()[-1]
        prefix = Path(images._run(python, "-c", "import sys; print(sys.base_prefix)").strip())
        assert prefix != Path("/usr"), f"Python {version} must be pyenv's, conda-forge's or uv's"

        def wanted(entry):
            return None if re.search(r"python3\.\d+/(site-packages|test|config-.*)$", entry.name) else entry

        with tarfile.open(folder / f"python{version}.tar", "w") as tar:
            for part in "bin", "lib":
                tar.add(prefix / part, f"python{version}/{part}", filter=wanted)

    return cached(f"python-tar-{version}", pack) / f"python{version}.tar"


def like_el8(*versions):
    """Debian 13 with rpm, whose python3 is 3.6 and has HTCondor's bindings. Other Pythons are in /opt."""
    script = f"""
        for file in /mnt/*.tar; do tar -C /opt --no-same-owner -xf $file; done; chmod -R go-w,a+rX /opt
        for file in /opt/*/lib/libpython3.[0-9]*.so*; do ln -s $file /usr/lib/ || :; done; ldconfig
        mv /usr/bin/python3.13 /usr/bin/debian-python; ln -sf /opt/python3.6/bin/python3.6 /usr/bin/python3
        mkdir -p {EL8_SITE}; mv /usr/lib/python3/dist-packages/*2 {EL8_SITE}
    """
    versions, below = ("3.6", *versions), _with("trixie", "rpm", "rpm")
    name = f"like-el8-{_short(script + str(versions))}"
    return [images.layer(name, below, script, lambda: map(_python, versions)), *below]


def add_python(machine, version):
    """Installs one of the Pythons of `like_el8`, beside 3.6."""
    if version == "3.13":
        # Another build would load Debian's libpython.
        machine.run("cp", "/usr/bin/debian-python", "/usr/bin/python3.13")
    else:
        machine.run("ln", "-s", f"/opt/python{version}/bin/python{version}", "/usr/bin/")


def add_the_releases_libraries(machine):
    """Gives Python 3.9 of `like_el8` what the released rpm takes from EL9."""
    site = machine.path("/opt/python3.9/lib/python3.9/site-packages")
    libraries = "jinja2", "numpy", "psutil", "python-dateutil"
    images._run(CHECKOUT / ".venv39/bin/python", "-m", "pip", "install", "--target", site, *libraries)
    (site / "bindings.pth").write_text(EL8_SITE)


def install(machine, *files, check=True):
    """Install or upgrade, as an admin would. Returns what the package manager printed."""
    for file in files:
        shutil.copy(file, machine.path("/tmp"))
    # Debian's rpm knows of no installed package.
    tool = "apt-get install -y" if files[0].suffix == ".deb" else "rpm -U --nodeps"
    paths = " ".join(f"/tmp/{file.name}" for file in files)
    return machine.shell(f"{tool} {paths} 2>&1", check=check, timeout=600)


def remove(machine, kind, *names):
    tool = "apt-get purge -y" if kind == "deb" else "rpm -e --nodeps"
    return machine.shell(f"{tool} {' '.join(names)} 2>&1", timeout=300)


def processes(machine, pattern):
    """Each one's pid and command line."""
    found = machine.run("pgrep", "-af", pattern, check=False).stdout.splitlines()
    # The first process's arguments name the tests' cache.
    return [line for line in found if not line.startswith("1 ")]


class Machine(Pool):
    """A machine of its own, on which no daemon is started and HTCondor is as Debian left it."""

    def __init__(self, layers, boards=()):
        super().__init__("23.9", boards, layers=layers)

    def _start(self):
        pass
