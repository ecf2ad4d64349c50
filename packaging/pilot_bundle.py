"""Builds the bundle for pilots."""

from __future__ import annotations

import shutil
import tarfile
from pathlib import Path

import contents
import libraries

from condor_gpu_monitor import __version__
from condor_gpu_monitor.common.settings import KNOBS
from condor_gpu_monitor.node.startd.config import HANDED_KNOB

NAME = "condor_gpu_monitor-pilot"
SOURCES = Path(__file__).resolve().with_name("pilot")
_CONDOR_KNOBS = """
    CONDOR_VERSION EXECUTE LIBEXEC LOG SPOOL STARTD_LOG STARTER_LOG
"""


def drop_in() -> str:
    lines = (f"    {HANDED_KNOB}{knob}=$({knob})" for knob in (*_CONDOR_KNOBS.split(), *KNOBS.values()))
    return (SOURCES / "pilot.conf").read_text(encoding="utf-8").replace("@KNOBS@", ";\\\n".join(lines))


def _lay_out(root: Path) -> None:
    code = root / "lib/condor_gpu_monitor"
    bundled = contents.add_node_half(code.parent)
    (code / "config.d/pilot.conf").write_text(drop_in(), encoding="utf-8")
    (root / "LICENSES.txt").write_text(libraries.licences(bundled), encoding="utf-8")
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
