"""A Windows machine: Wine in namespaces of its own, with a Python for Windows, our wheel and nvml.dll."""

import configparser
import contextlib
import ctypes
import hashlib
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from packaging.requirements import Requirement

from tests.support import images, nvidia
from tests.support.cache import CACHE, CHECKOUT, cached, digest

PORT = Path(__file__).parent / "wine_sim"
PYTHON_VERSION = "3.11"
PYTHON = r"C:\Program Files\Python\python.exe"
VENV = r"C:\Program Files\condor_gpu_monitor"
COMMAND = rf"{VENV}\Scripts\condor_gpu_monitor.exe"
# Without the overrides, Wine would offer to download .NET and a browser.
_WINE = {"WINEPREFIX": "/wine", "WINEDEBUG": "-all", "WINEDLLOVERRIDES": "mscoree,mshtml=", "LANG": "C.UTF-8"}
_MARKERS = {"sys_platform": "win32", "platform_system": "Windows", "os_name": "nt"}
_CLONE_NEWNET = 0x40000000
# We must not count on these on Windows, so our nvml.dll has them under other names.
_LINUX_ONLY = "GetMinorNumber", "GetNumaNodeId", "GetMigMode", "RegisterEvents"

_BOOT = """
mount -t overlay overlay -o lowerdir={layers},upperdir=upper,workdir=work root
cd root
mkdir -p sim mnt/old
mount --bind ../sim sim
mount -t proc proc proc
mount --rbind /dev dev
pivot_root . mnt/old
cd /
hash -r
umount -l /mnt/old
ip link set lo up
echo win1 > /proc/sys/kernel/hostname
echo 127.0.0.1 win1 localhost > /etc/hosts
: > /etc/resolv.conf
wineserver -p
wine wineboot < /dev/null > /dev/null 2>&1
echo ready
while :; do sleep 1000 & wait; done
"""


def _layer(name, below, commands, files=()):
    """With no network, so that nothing in Wine can look for one."""
    variables = " ".join(f"{key}={value}" for key, value in _WINE.items())
    script = shlex.quote("; ".join([*commands, "wineserver -k", "wineserver -w"]))
    return [images.layer(name, below, f"env {variables} unshare -n sh -ec {script}", files), *below]


def _wine(*words):
    return f"{shlex.join(['wine', *words])} < /dev/null"


def _tools():
    root = images.debian("trixie")
    install = (
        "apt-get install -y --no-install-recommends wine wine64 gcc-mingw-w64-x86-64-win32; apt-get clean"
    )
    return [images.layer("wine-trixie", [root], install), root]


def _python():
    def build(folder):
        if not shutil.which("micromamba"):
            raise RuntimeError("the tests under Wine need micromamba, to fetch a Python for Windows")
        with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
            create = "micromamba", "create", "-q", "-y", "--platform", "win-64", "-c", "conda-forge"
            places = "--root-prefix", scratch, "--prefix", f"{scratch}/Python"
            subprocess.run([*create, *places, f"python={PYTHON_VERSION}"], check=True)
            subprocess.run(["tar", "-cf", folder / "python.tar", "-C", scratch, "Python"], check=True)

    return cached(f"windows-python-{PYTHON_VERSION}", build) / "python.tar"


def _dependencies():
    """pip judges markers by the machine that it runs on, so this names colorama, which tqdm needs."""

    def download(folder):
        target = "--only-binary", ":all:", "--platform", "win_amd64", "--python-version", PYTHON_VERSION
        pip = sys.executable, "-m", "pip", "download", "-q"
        subprocess.run([*pip, *target, "--dest", folder, "colorama", *_requirements()], check=True)

    return cached(f"downloads-windows-{_requirements_name()}", download).glob("*.whl")


def _requirements():
    setup = configparser.ConfigParser()
    setup.read(CHECKOUT / "setup.cfg")
    extras = setup["options.extras_require"]
    lines = "\n".join([setup["options"]["install_requires"], extras["gcp"], extras["otlp"]]).splitlines()
    wanted = map(Requirement, filter(None, lines))
    return [f"{r.name}{r.specifier}" for r in wanted if not r.marker or r.marker.evaluate(_MARKERS)]


def _requirements_name():
    return hashlib.sha256(" ".join([PYTHON_VERSION, *_requirements()]).encode()).hexdigest()[:12]


def _installed():
    """The layers of a machine on which pip has installed our wheel, with the cloud clients."""
    unpack = "tar -xf /mnt/python.tar -C '/wine/drive_c/Program Files'"
    venv = _wine(PYTHON, "-m", "venv", VENV)
    commands = _wine("wineboot", "--init"), unpack, venv
    layers = _layer(f"wine-python-{PYTHON_VERSION}", _tools(), commands, lambda: [_python()])
    pip = rf"{VENV}\Scripts\python.exe", "-m", "pip", "install", "--no-index", "--find-links", r"Z:\mnt"
    name = f"wine-dependencies-{_requirements_name()}"
    layers = _layer(name, layers, [_wine(*pip, "--no-compile", *_requirements())], _dependencies)
    wheel = images.wheel()
    return _layer(f"{wheel.parent.name}-wine", layers, [_wine(*pip, "condor_gpu_monitor[gcp,otlp]")], [wheel])


def _driver():
    ours = [file for file in nvidia.SOURCES.iterdir() if file.name.startswith(("call", "world", "nvml"))]
    port = [file for file in PORT.rglob("*") if file.is_file()]
    compiler = "x86_64-w64-mingw32-gcc -O2 -shared -static -Wno-attributes -I. -include posix.h"
    hidden = " ".join(f"-DnvmlDevice{call}=linux{call}" for call in _LINUX_ONLY)
    script = f"cd /mnt; mkdir sys; mv mman.h sys; {compiler} {hidden} -o /nvml.dll *.c -pthread"
    name = f"wine-nvml-{digest([*ours, *port, Path(__file__)])}"
    return images.layer(name, _tools(), script, ours + port) / "nvml.dll"


def _is_python_of(process, member):
    try:
        return os.getsid(member.pid) == process.pid and member.cmdline()[:1] == [PYTHON]
    except (OSError, psutil.Error):
        return False


class Windows:
    """Its network has only loopback. `gpus` sets loads and faults, and `path` reaches its files."""

    def __init__(self, boards):
        self._layers, self._driver = _installed(), _driver()
        self.folder = Path(tempfile.mkdtemp(prefix="windows-", dir=CACHE))
        for name in "root", "upper", "work", "sim":
            (self.folder / name).mkdir()
        self.gpus = nvidia.Gpus(self.folder / "sim", boards)
        self._environment = {
            "PATH": f"{images.PATH}:/sbin:/bin",
            "XDG_RUNTIME_DIR": "/run",  # or Wine complains on each program's stderr
            **_WINE,
            "SIMULATED_GPUS": r"Z:\sim\journal",
            "SIMULATED_BOOT": str(time.time() - nvidia.boot_time()),
            # Google's client is never to look for a metadata server.
            "NO_GCE_CHECK": "true",
        }
        self._background = []

    def __enter__(self):
        namespaces = ["unshare", "--mount", "--pid", "--net", "--uts", "--ipc", "--kill-child"]
        script = _BOOT.format(layers=":".join(map(str, self._layers)))
        self._holder = subprocess.Popen(
            ["setpriv", "--pdeathsig", "KILL", *namespaces, "sh", "-ec", script],
            cwd=self.folder,
            stdout=subprocess.PIPE,
            env=self._environment,
        )
        self._init = None
        try:
            assert self._holder.stdout.readline() == b"ready\n"
            self._init = int(Path(f"/proc/{self._holder.pid}/task/{self._holder.pid}/children").read_text())
            shutil.copy(self._driver, self.path(r"C:\windows\system32"))
            guard = CHECKOUT / "tests/node/exporters/loopback_only/sitecustomize.py"
            shutil.copy(guard, self.path(rf"{VENV}\Lib\site-packages"))
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception):
        # The end of a namespace's first process ends all the others.
        os.kill(self._init or self._holder.pid, signal.SIGKILL)
        for process in (*self._background, self._holder):
            process.communicate()
        if not os.environ.get("KEEP_POOLS"):
            shutil.rmtree(self.folder, ignore_errors=True)

    def path(self, name):
        """The file that Windows knows by this name on C:, which must have the right case."""
        return Path(f"/proc/{self._init}/root/wine/drive_c", *name.removeprefix("C:\\").split("\\"))

    def start(self, *words, **variables):
        """Run a Windows program, with pipes as its streams."""
        process = subprocess.Popen(
            ["nsenter", "-t", str(self._init), "-m", "-p", "-n", "-u", "-i", "-r", "--wdns=/wine/drive_c"]
            + ["wine", *map(str, words)],
            env={**self._environment, **variables},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,
        )
        self._background.append(process)
        return process

    def signal_python(self, process, number):
        """Signal the interpreter behind a program's launchers. To Wine, SIGINT is Ctrl-C."""
        (python,) = (
            member
            for member in psutil.Process(self._init).children(recursive=True)
            if _is_python_of(process, member)
        )
        python.send_signal(number)

    def run(self, *words, **variables):
        process = self.start(*words, **variables)
        streams = process.communicate(timeout=240)
        self._background.remove(process)
        out, err = (stream.decode("cp1252").replace("\r\n", "\n") for stream in streams)
        assert "Traceback" not in err, err
        return subprocess.CompletedProcess(words, process.returncode, out, err)

    def command(self, *arguments, **variables):
        return self.run(COMMAND, *arguments, **variables)

    def idle_process(self):
        """The Windows pid of a new process that does nothing, to which a load can be given."""
        code = "import os, sys; print(os.getpid(), flush=True); sys.stdin.read()"
        return int(self.start(PYTHON, "-c", code).stdout.readline())

    @contextlib.contextmanager
    def network(self):
        """Sockets that this thread makes meanwhile are on the machine's loopback."""
        setns = ctypes.CDLL(None).setns
        with open("/proc/thread-self/ns/net") as own, open(f"/proc/{self._init}/ns/net") as its:
            assert setns(its.fileno(), _CLONE_NEWNET) == 0
            try:
                yield
            finally:
                assert setns(own.fileno(), _CLONE_NEWNET) == 0
