"""Lays out the files of the node's package and of the reports' package, alike for the deb and the rpm."""

from __future__ import annotations

import re
import shutil
from collections.abc import Mapping
from importlib.metadata import Distribution
from pathlib import Path
from typing import NamedTuple

import libraries

NODE = "condor-gpu-monitor"
REPORTS = f"{NODE}-reports"
SUMMARY = "Per-job GPU accounting for HTCondor"
SOURCES = Path(__file__).resolve().parent
_CODE = libraries.CHECKOUT / "condor_gpu_monitor"
# The folders of our code that only the reports' package has.
_POOL_HALF = "pool", "cli/pool", "cli/leases"
_LITTER = shutil.ignore_patterns("__pycache__", "*~", ".*")


class Contents(NamedTuple):
    root: Path
    bundled: list[Distribution]


def write(file: Path, content: str | bytes, mode: int = 0o644) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(content.encode() if isinstance(content, str) else content)
    file.chmod(mode)


def filled(template: Path, values: Mapping[str, str]) -> str:
    """The template's text, with a value in place of each @NAME@."""
    return re.sub("@([A-Z_]+)@", lambda found: values[found[1]], template.read_text(encoding="utf-8"))


def add_node_half(folder: Path) -> list[Distribution]:
    """Puts the node half and its libraries in a folder for `sys.path`. Returns the libraries."""
    shutil.copytree(_CODE, folder / _CODE.name, ignore=_LITTER)
    for part in _POOL_HALF:
        shutil.rmtree(folder / _CODE.name / part)
    return libraries.bundle_for_nodes(folder)


def of_the_node(root: Path) -> Contents:
    bundled = add_node_half(root / "usr/lib" / NODE)
    shutil.copytree(libraries.CHECKOUT / "docs", root / "usr/share/doc" / NODE)
    _settle_modes(root)
    write(root / "usr/bin" / _CODE.name, (SOURCES / "command.in").read_bytes(), 0o755)
    write(root / "usr/libexec" / NODE / "hook", (SOURCES / "hook.sh").read_bytes(), 0o755)
    write(root / f"usr/lib/sysusers.d/{NODE}.conf", (SOURCES / "sysusers.conf").read_bytes())
    write(root / "usr/share/doc" / NODE / "NEWS.md", (libraries.CHECKOUT / "CHANGELOG.md").read_bytes())
    for unit in _CODE.glob("share/*.service"):
        text = filled(unit, {"PROGRAM": f"/usr/bin/{_CODE.name}"})
        write(root / "usr/lib/systemd/system" / unit.name, text)
    return Contents(root, bundled)


def of_the_reports(root: Path, processor: str, node: Contents) -> Contents:
    for part in _POOL_HALF:
        shutil.copytree(_CODE / part, root / "usr/lib" / NODE / _CODE.name / part, ignore=_LITTER)
    bundled = libraries.bundle_for_reports(root / "usr/lib" / REPORTS, processor, node.bundled)
    _settle_modes(root)
    return Contents(root, bundled)


def _settle_modes(root: Path) -> None:
    """Whatever the checkout's modes, the courier must be root's alone to write. No module is a command."""
    for path in root.rglob("*"):
        path.chmod(0o755 if path.is_dir() or path.suffix == ".so" else 0o644)
        if path.suffix == ".py":
            path.write_bytes(re.sub(rb"\A#!.*", b"#", path.read_bytes()))
