"""Installing, renewing and removing our drop-ins in HTCondor's configuration files."""

from __future__ import annotations

import contextlib
import glob
import os
import re
from collections.abc import Collection, Iterator

from condor_gpu_monitor.admin.configure import drop_ins
from condor_gpu_monitor.admin.configure.drop_ins import MONITOR, file_name
from condor_gpu_monitor.admin.configure.sections import ConfigFile
from condor_gpu_monitor.common.errors import UserError
from condor_gpu_monitor.common.host import files
from condor_gpu_monitor.node.startd.config import read_config
from condor_gpu_monitor.node.startd.tools import ToolError, ToolMissing, run_tool

# The drop-ins that work without the monitor, and what is lost without each. They go only when named.
INDEPENDENT = {
    "history": "the schedd deletes old history",
    "leases": "any job may take a leased GPU",
    "claim-fit": "a job may reuse a larger claim",
    "archive": "the archive gets no updates",
}
KEEP_STORE = "99-gpu-monitor-keep-store.conf"
_KEEP_STORE_TEXT = """\
# Left by condor_gpu_monitor configure. Delete this file, and condor_preen will delete the monitor's store.
VALID_SPOOL_FILES = $(VALID_SPOOL_FILES) gpu_monitor*
"""
# The files of a LOCAL_CONFIG_DIR that HTCondor skips by default.
_SKIPPED = re.compile(r"[.#].*|.*(~|\.(rpm(save|new)|dpkg-\w+|cfsaved|sh|py))")


def _local_folders() -> list[str]:
    return read_config("^LOCAL_CONFIG_DIR$").get("LOCAL_CONFIG_DIR").replace(",", " ").split()


def default_folder() -> str:
    """Of HTCondor's folders, the last that has the monitor's drop-in, or else the last of all."""
    try:
        folders = _local_folders()
    except ToolMissing:
        raise UserError(
            "HTCondor is not installed, or not on PATH; name the folder with --config-dir"
        ) from None
    if not folders:
        raise UserError(
            "HTCondor has no LOCAL_CONFIG_DIR; use --config-dir, or add the text of --print by hand"
        )
    with_main = [it for it in folders if os.path.lexists(os.path.join(it, drop_ins.MAIN))]
    return (with_main or folders)[-1]


def _is_read_by_htcondor(folder: str) -> bool:
    return os.path.realpath(folder) in map(os.path.realpath, _local_folders())


def _files_read_with(folder: str) -> list[str]:
    """The folder's files. If it is one of HTCondor's, also all the others that HTCondor reads."""
    found = []
    with contextlib.suppress(OSError):
        names = sorted(name for name in os.listdir(folder) if not _SKIPPED.fullmatch(name))
        found += [os.path.join(folder, name) for name in names]
    with contextlib.suppress(ToolError):
        if _is_read_by_htcondor(folder):
            found += re.findall(r"^\s+(/.*\S)", run_tool(["condor_config_val", "-config"]), re.MULTILINE)
    by_real_path: dict[str, str] = {}
    for path in filter(os.path.isfile, found):
        by_real_path.setdefault(os.path.realpath(path), path)
    return list(by_real_path.values())


@contextlib.contextmanager
def _explained(action: str, path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        hint = "; run this as root" if isinstance(error, PermissionError) and os.geteuid() else ""
        raise UserError(f"cannot {action} {path}: {error.strerror}{hint}") from None


class Installation:
    """Our drop-ins in `folder`, and in the other files that HTCondor reads with it.

    `report` says in words what was done, and `failures` which files beyond our own could not be renewed.
    """

    def __init__(self, folder: str) -> None:
        self._folder, self._known = folder, drop_ins.fingerprints()
        self._own_paths = {os.path.join(folder, file_name(name)) for name in self._known}
        self._files: dict[str, ConfigFile] = {}
        self.report: list[str] = []
        self.failures: list[str] = []
        names = {file_name(name): name for name in self._known}
        for path in _files_read_with(folder):
            if (name := os.path.basename(path)) == KEEP_STORE:
                continue
            try:
                file = ConfigFile(self._read(path), self._known, names.get(name))
            except UserError:
                if path in self._own_paths:
                    raise
                continue  # A file that this user may not read is not ours.
            if file.drop_ins:
                self._files[path] = file

    def places(self, name: str) -> list[str]:
        """The files that held a drop-in when this was made, or hold it after a removal."""
        return [path for path, file in self._files.items() if name in file.drop_ins]

    def is_of_another_program(self) -> bool:
        """Whether the configured monitor is another installation's."""
        return any(self._names_another_program(self._files[path]) for path in self.places(MONITOR)[-1:])

    def install(self, name: str) -> None:
        """Give the drop-in a file of its own, unless a file has it already. Call `renew` as well."""
        path = os.path.join(self._folder, file_name(name))
        if name == MONITOR:
            self._delete_keep_store_drop_in()
        if path in self._files and name not in self._files[path].drop_ins:
            self._rewrite(path, added=[name])
            del self._files[path]
        elif path not in self._files and (name == MONITOR or not self.places(name)):
            self._write(path, drop_ins.render(name))

    def renew(self, names: Collection[str] | None = None) -> None:
        """Bring each file that holds one of these drop-ins, or any, up to this release."""
        for path, file in self._files.items():
            try:
                if names is None or set(names) & set(file.drop_ins):
                    self._rewrite(path)
            except UserError as error:
                if path in self._own_paths:
                    raise
                self.failures.append(
                    f"{error}. Renew its {', '.join(file.drop_ins)} from `configure --print`"
                )

    def remove(self, names: Collection[str]) -> list[str]:
        """Take drop-ins out of our own files, and return the names of those that were there.

        Any other file may serve other machines too, and is left alone.
        """
        removed: list[str] = []
        for path, file in list(self._files.items()):
            held = [name for name in file.drop_ins if name in names]
            if held and path not in self._own_paths:
                self.report.append(f"{path} still has {', '.join(held)}: edit that file yourself")
            elif held:
                removed += held
                del self._files[path]
                self._save_remainder(path, self._text(path, file, dropped=held))
        return removed

    def keep_store(self) -> None:
        """Leave a file that keeps condor_preen from the monitor's store, if this machine has one."""
        with contextlib.suppress(ToolError):
            spool = read_config("^SPOOL$").get("SPOOL")
            if _is_read_by_htcondor(self._folder) and glob.glob(f"{glob.escape(spool)}/gpu_monitor*"):
                self._write(os.path.join(self._folder, KEEP_STORE), _KEEP_STORE_TEXT)
                self.report[-1] += ", which keeps the monitor's store from condor_preen"

    def _save_remainder(self, path: str, text: str) -> None:
        rest = ConfigFile(text, self._known)
        target = path
        if len(rest.drop_ins) == 1:
            # A file's name says what it holds, where that name is free.
            fitting = os.path.join(self._folder, file_name(rest.drop_ins[0]))
            target = path if os.path.lexists(fitting) else fitting
        elif text and not rest.drop_ins:
            # Under its old name, an upgrade would put the drop-in back.
            target = f"{path.removesuffix('.conf')}-site.conf"
            text = self._read(target) + text
        if text:
            self._write(target, text)
        if rest.drop_ins:
            self._files[target] = rest
        if not text or target != path:
            with _explained("remove", path):
                files.remove_file(path)
            self.report.append(f"Removed {path}")

    def _delete_keep_store_drop_in(self) -> None:
        with contextlib.suppress(OSError):
            files.remove_file(os.path.join(self._folder, KEEP_STORE))

    def _names_another_program(self, file: ConfigFile) -> bool:
        program = file.value("STARTD.GPU_MONITOR")
        return bool(program) and os.path.realpath(program or "") != os.path.realpath(drop_ins.program())

    def _rewrite(self, path: str, added: Collection[str] = ()) -> None:
        self._write(path, self._text(path, self._files[path], added=added))

    def _text(
        self, path: str, file: ConfigFile, *, added: Collection[str] = (), dropped: Collection[str] = ()
    ) -> str:
        names = [name for name in (*file.drop_ins, *added) if name not in dropped]
        keeps_monitor = MONITOR in names and path not in self._own_paths and self._names_another_program(file)
        if keeps_monitor:
            names.remove(MONITOR)
        text, kept = file.rewritten({name: drop_ins.render(name) for name in names}, dropped)
        if kept and path in self._own_paths:
            self.report.append(f"Kept {len(kept)} line(s) of your own from {path}, such as: {kept[0]:.80}")
        return text

    def _read(self, path: str) -> str:
        if not os.path.isfile(path):
            return ""
        with _explained("read", path), open(path, "rb", opener=files.open_file) as file:
            return file.read().decode(errors="surrogateescape")

    def _write(self, path: str, text: str) -> None:
        if self._read(path) == text:
            self.report.append(f"{path} is up to date")
            return
        content = text.encode(errors="surrogateescape")
        with _explained("write", path):
            if path in self._files and path not in self._own_paths:
                if not os.path.realpath(path).startswith((f"{os.path.realpath(self._folder)}/", "/etc/")):
                    raise UserError(f"{path} was left alone, since other machines may read it too")
                files.save_output(path, content, durable=True)
            else:
                files.make_folders(self._folder, 0o755, ignore_umask=True)
                files.replace_file(path, content, durable=True)
        self.report.append(f"Wrote {path}")
