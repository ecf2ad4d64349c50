"""Builds two debs, two rpms and the pilots' bundle. `make packages` runs it with the oldest Python, 3.9."""

from __future__ import annotations

import argparse
import email.utils
import gzip
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
import textwrap
import time
from collections.abc import Mapping
from pathlib import Path

import contents
import libraries
import manual
import pilot_bundle
from contents import NODE, REPORTS, SOURCES, Contents, filled, write

from condor_gpu_monitor import __version__

_NO_ONE = "condor_gpu_monitor packagers <nobody@example.invalid>"
# The processors for which the reports' libraries have wheels, and Debian's name for each.
_PROCESSORS = {"x86_64": "amd64", "aarch64": "arm64"}
# Debian's policy wants a reference in place of this text.
_APACHE = re.compile(
    r"Apache License\s+Version 2\.0, January 2004.*?additional liability\."
    r"(\s+END OF TERMS AND CONDITIONS)?(\s+APPENDIX.*?limitations under the License\.)?",
    re.DOTALL,
)


def _run(*command: str | Path, folder: Path) -> None:
    # The packaging tools are the system's, and must not meet another Python.
    environment = {**os.environ, "PATH": "/usr/sbin:/usr/bin:/sbin:/bin"}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{command[0]} failed:\n{done.stdout}{done.stderr}")


def _description(package: str) -> str:
    return (SOURCES / f"{package}.txt").read_text(encoding="utf-8").strip()


def _add_manual(root: Path) -> None:
    page = gzip.compress(manual.page(contents.SUMMARY).encode(), mtime=0)
    write(root / "usr/share/man/man1/condor_gpu_monitor.1.gz", page)
    write(root / "usr/share/bash-completion/completions/condor_gpu_monitor", manual.completion("bash"))


def _copy(package: Contents, root: Path) -> Path:
    return Path(shutil.copytree(package.root, root, copy_function=os.link))


def build_debs(work: Path, node: Contents, reports: Contents, common: Mapping[str, str]) -> list[Path]:
    source, processor = work / NODE, _PROCESSORS[common["PROCESSOR"]]
    values = {**common, "DATE": email.utils.formatdate(localtime=True), "PROCESSOR": processor}
    for key, name, package in ("NODE", NODE, node), ("REPORTS", REPORTS, reports):
        _copy(package, source / name)
        values[f"{key}_DESCRIPTION"] = textwrap.indent(_description(name).replace("\n\n", "\n.\n"), " ")
        licences = _APACHE.sub(
            "See /usr/share/common-licenses/Apache-2.0.", libraries.licences(package.bundled)
        )
        text = filled(SOURCES / "copyright.in", {"LICENCES": licences})
        write(source / f"debian/{name}.copyright", text)
    write(source / NODE / "usr/share/zsh/vendor-completions/_condor_gpu_monitor", manual.completion("zsh"))
    for template in (SOURCES / "debian").iterdir():
        mode = 0o755 if template.name == "rules" else 0o644
        write(source / "debian" / template.name, filled(template, values), mode)
    options = "--build=binary", "--no-sign", "--ignore-builtin-builddeps", f"--host-arch={processor}"
    _run("dpkg-buildpackage", *options, folder=source)
    return list(work.glob("*.deb"))


def build_rpms(work: Path, node: Contents, reports: Contents, common: Mapping[str, str]) -> list[Path]:
    options = f"--define=_topdir {work}", f"--dbpath={work}/db", f"--target={common['PROCESSOR']}"
    for name, package in (NODE, node), (REPORTS, reports):
        root = _copy(package, work / "SOURCES" / name)
        write(root / "usr/share/licenses" / name / "LICENSE", (libraries.CHECKOUT / "LICENSE").read_bytes())
        write(root / "usr/share/licenses" / name / "LICENSES-bundled", libraries.licences(package.bundled))
        if name == NODE:
            write(root / "usr/share/zsh/site-functions/_condor_gpu_monitor", manual.completion("zsh"))
        provides = (
            f"bundled(python3dist({libraries.name_of(one)})) = {one.version}" for one in package.bundled
        )
        values = {
            **common,
            "DATE": time.strftime("%a %b %d %Y"),
            "DESCRIPTION": _description(name),
            "BUNDLED": "\n".join(f"Provides: {one}" for one in provides),
        }
        write(work / f"{name}.spec", filled(SOURCES / f"{name}.spec", values))
        # The payload that EL8's rpm can read, with the files as they came.
        macros = "_rpmformat 4", "_binary_payload w3.gzdio", "_binary_filedigest_algorithm 8"
        macros += "__os_install_post %{nil}", "_build_id_links none"
        _run("rpmbuild", "-bb", *options, *(f"--define={one}" for one in macros), f"{name}.spec", folder=work)
    return list(work.glob("RPMS/*/*.rpm"))


def _settings(parser: argparse.ArgumentParser) -> dict[str, str]:
    """The values for the templates, some of which come from the environment."""
    bindings = libraries.required()[libraries.BINDINGS]
    settings = {
        "VERSION": __version__,
        "RELEASE": os.environ.get("RELEASE") or "1",
        "PACKAGER": os.environ.get("PACKAGER") or _NO_ONE,
        "PROCESSOR": os.environ.get("PROCESSOR") or platform.machine(),
        "SUMMARY": contents.SUMMARY,
        "CONDOR": next(one.version for one in bindings.specifier if one.operator == ">="),
    }
    if not re.fullmatch(r"\d[a-z\d.]*", settings["RELEASE"]):
        parser.error(f"RELEASE must be like 2 or 2.site1, not {settings['RELEASE']!r}")
    if not re.fullmatch(r"[^<>%\n]+ <[^<>%\s]+@[^<>%\s]+>", settings["PACKAGER"]):
        parser.error(f"PACKAGER must be like 'Name <address@host>', not {settings['PACKAGER']!r}")
    if settings["PROCESSOR"] not in _PROCESSORS:
        parser.error(f"PROCESSOR must be {' or '.join(_PROCESSORS)}, not {settings['PROCESSOR']!r}")
    if "{}.{}".format(*sys.version_info) != libraries.PYTHONS[0]:
        parser.error(f"the libraries must be chosen by Python {libraries.PYTHONS[0]}. Run: make packages")
    return settings


def _deliver(packages: list[Path], folder: Path) -> None:
    """Copies packages of one kind to the folder, in place of those of earlier builds."""
    for earlier in folder.glob(f"condor?gpu?monitor[-_]*{packages[0].suffix}"):
        earlier.unlink()
    for package in sorted(packages):
        print("Wrote", shutil.copy(package, folder), flush=True)


def main() -> None:
    builders = {"deb": build_debs, "rpm": build_rpms}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where to put the packages")
    parser.add_argument("--only", choices=[*builders, "pilot"])
    arguments = parser.parse_args()
    settings = _settings(parser)
    os.umask(0o022)
    arguments.folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as temporary:
        work = Path(temporary)
        if arguments.only in (None, "pilot"):
            _deliver([pilot_bundle.build(work / "pilot")], arguments.folder)
        if kinds := [kind for kind in builders if arguments.only in (None, kind)]:
            node = contents.of_the_node(work / NODE)
            _add_manual(node.root)
            reports = contents.of_the_reports(work / REPORTS, settings["PROCESSOR"], node)
            for kind in kinds:
                _deliver(builders[kind](work / kind, node, reports, settings), arguments.folder)


if __name__ == "__main__":
    main()
