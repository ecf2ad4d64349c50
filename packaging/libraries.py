"""Bundles the libraries that setup.cfg requires, with their licences. It must run on the oldest Python."""

from __future__ import annotations

import configparser
import itertools
import re
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Iterable, Sequence
from importlib.metadata import Distribution, distributions
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name, parse_wheel_filename

CHECKOUT = Path(__file__).resolve().parents[1]
# HTCondor's own packages bring these.
BINDINGS = "htcondor"
# What the node's commands need. Each has a wheel of pure Python.
_OF_A_NODE = "charset-normalizer", "nvidia-ml-py", "prometheus-client", "python-dateutil"
PYTHONS = [f"3.{minor}" for minor in range(9, 16)]
# Up to EL8's glibc, 2.28.
_WHEEL_PLATFORMS = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, 29))]
# Wheels without a licence file, and the module that begins with the licence.
_LICENCE_IN_SOURCE = {"nvidia-ml-py": "pynvml.py"}
# Commands, files for compilers and type checkers, and a sample, which would hide a module of its name.
_UNWANTED = re.compile(r"[^/]*\.data/.*|.*\.(sh|c|h|pyi)|example\.py")


def required() -> dict[str, Requirement]:
    """What setup.cfg requires on Linux, by name."""
    setup = configparser.ConfigParser()
    setup.read(CHECKOUT / "setup.cfg", encoding="utf-8")
    listed = map(Requirement, setup["options"]["install_requires"].strip().splitlines())
    return {canonicalize_name(one.name): one for one in listed if not one.marker or one.marker.evaluate()}


def name_of(library: Distribution) -> str:
    return canonicalize_name(library.metadata["Name"])


def bundle_for_nodes(folder: Path) -> list[Distribution]:
    """Unpacks the node's libraries, which suit every Python and processor, and returns them."""
    with tempfile.TemporaryDirectory() as wheels:
        for wheel in _download(Path(wheels), _OF_A_NODE, "--platform=any"):
            _unpack(wheel, folder)
    return _found_in([folder])


def bundle_for_reports(folder: Path, processor: str, present: Iterable[Distribution]) -> list[Distribution]:
    """Unpacks all the other libraries, but for those that are `present`, and returns them.

    Pure Python goes to `any`, and compiled code to `python3.N`, or to `abi3` if it suits later Pythons too.
    """
    platforms = [f"--platform={tag}_{processor}" for tag in _WHEEL_PLATFORMS]
    left_out = {BINDINGS, *map(name_of, present)}
    with tempfile.TemporaryDirectory() as wheels:
        compiled = []
        for wheel in _download(Path(wheels, "all"), required().keys() - left_out, *platforms):
            if (name := parse_wheel_filename(wheel.name)[0]) in left_out:
                continue
            if wheel.name.endswith("-none-any.whl"):
                _unpack(wheel, folder / "any")
            else:
                compiled.append(name)
        stable: dict[str, str] = {}
        for python in reversed(PYTHONS):
            target = "--no-deps", f"--python-version={python}", *platforms
            for wheel in _download(Path(wheels, python), compiled, *target):
                name = parse_wheel_filename(wheel.name)[0]
                if "-abi3-" in wheel.name and name not in stable:
                    stable[name] = wheel.name
                    _unpack(wheel, folder / "abi3")
                elif stable.get(name) != wheel.name:
                    _unpack(wheel, folder / f"python{python}")
    return _found_in(folder.iterdir())


def licences(libraries: Sequence[Distribution]) -> str:
    return "\n".join(
        f"==== {name_of(one)} {one.version} ====\n\n{_licence(one).strip()}\n" for one in libraries
    )


def _download(folder: Path, names: Iterable[str], *options: str) -> list[Path]:
    wanted = sorted(str(required().get(name, name)) for name in names)
    pip = [sys.executable, "-m", "pip", "download", "-qq", "--only-binary=:all:", "--dest", str(folder)]
    if subprocess.run([*pip, *options, *wanted]).returncode:
        sys.exit(f"pip could not get {', '.join(wanted)} with {' '.join(options[:3])}")
    return sorted(folder.iterdir())


def _unpack(wheel: Path, folder: Path) -> None:
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder, itertools.filterfalse(_UNWANTED.fullmatch, archive.namelist()))


def _found_in(folders: Iterable[Path]) -> list[Distribution]:
    """Each version of each library once, in order."""
    found = {(name_of(one), one.version): one for one in distributions(path=list(map(str, folders)))}
    return [found[key] for key in sorted(found)]


def _licence(library: Distribution) -> str:
    files = [
        file
        for file in library.files or ()
        if file.parts[0].endswith(".dist-info") and re.match("LICEN[CS]E|COPYING|NOTICE", file.name, re.I)
    ]
    if files:
        return "\n".join(file.read_text() for file in files)
    if name_of(library) not in _LICENCE_IN_SOURCE:
        sys.exit(f"{name_of(library)} comes without a licence, so it can't be bundled")
    source = Path(str(library.locate_file(_LICENCE_IN_SOURCE[name_of(library)]))).read_text(encoding="utf-8")
    comment = itertools.takewhile(lambda line: line.startswith("#"), source.splitlines())
    return "\n".join(line.lstrip("#").removeprefix(" ") for line in comment)
