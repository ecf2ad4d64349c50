"""Builds the bundle for pilots."""

from __future__ import annotations

import platform
import shutil
import tarfile
import tempfile
from pathlib import Path

import libraries

from condor_gpu_monitor import __version__
from condor_gpu_monitor.common.settings import KNOBS
from condor_gpu_monitor.node.startd.config import HANDED_KNOB

NAME = "condor_gpu_monitor-pilot"
SOURCES = Path(__file__).resolve().with_name("pilot")
# What a node's commands need. All suit any Python 3. Only psutil is compiled, and few kernels call for it.
_LIBRARIES = "charset-normalizer", "nvidia-ml-py", "prometheus-client", "python-dateutil"
_CONDOR_KNOBS = """
    CONDOR_VERSION EXECUTE LIBEXEC LOG SPOOL STARTD_LOG STARTER_LOG
"""


def drop_in() -> str:
    lines = (f"    {HANDED_KNOB}{knob}=$({knob})" for knob in (*_CONDOR_KNOBS.split(), *KNOBS.values()))
    return (SOURCES / "pilot.conf").read_text(encoding="utf-8").replace("@KNOBS@", ";\\\n".join(lines))


def _add_libraries(folder: Path) -> str:
    """Returns their licences."""
    licences = []
    for names, tags in (_LIBRARIES, ()), (["psutil"], [f"manylinux2014_{platform.machine()}"]):
        with tempfile.TemporaryDirectory() as part:
            libraries.bundle(Path(part), names, tags)
            licences.append(Path(part, libraries.LICENCES).read_text(encoding="utf-8"))
            shutil.copytree(
                part, folder, ignore=shutil.ignore_patterns(libraries.LICENCES), dirs_exist_ok=True
            )
    return "\n".join(licences)


def _lay_out(root: Path) -> None:
    code = root / "lib/condor_gpu_monitor"
    shutil.copytree(
        libraries.CHECKOUT / code.name, code, ignore=shutil.ignore_patterns("__pycache__", "*~", ".*")
    )
    (code / "config.d/pilot.conf").write_text(drop_in(), encoding="utf-8")
    (root / libraries.LICENCES).write_text(_add_libraries(code.parent), encoding="utf-8")
    (root / "bin").mkdir()
    shutil.copy(SOURCES / "command", root / "bin" / code.name)
    shutil.copy(SOURCES / "glidein_setup.sh", root)
    shutil.copy(libraries.CHECKOUT / "LICENSE", root)
    shutil.copy(libraries.CHECKOUT / "docs/pilots.md", root / "README.md")


def _for_anyone(entry: tarfile.TarInfo) -> tarfile.TarInfo:
    entry.uid, entry.gid, entry.uname, entry.gname = 0, 0, "root", "root"
    runs = entry.isdir() or entry.name.startswith(f"{NAME}/bin/") or entry.name.endswith(".sh")
    entry.mode = 0o755 if runs else 0o644
    return entry


def build(work: Path) -> Path:
    _lay_out(work / NAME)
    packed = work / f"{NAME}-{__version__}.tar.gz"
    with tarfile.open(packed, "w:gz") as archive:
        archive.add(work / NAME, NAME, filter=_for_anyone)
    return packed
