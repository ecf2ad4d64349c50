"""The file in which an exporter notes how far it has sent."""

from __future__ import annotations

import json
import os

from condor_gpu_monitor.common.errors import UserError
from condor_gpu_monitor.common.host import locks
from condor_gpu_monitor.common.host.files import make_folders, open_file, replace_file

VERSION = 1


def default_path(name: str) -> str:
    """The path of an exporter's position file.

    It is in the folder that a systemd unit or a Windows task is given, or else among the user's own state.
    """
    home = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    given = os.environ.get("STATE_DIRECTORY", "").split(os.pathsep)[0]
    folder = given or os.path.join(home, "condor_gpu_monitor")
    return os.path.join(folder, f"{name}-position.json")


class Position:
    """How far an exporter has sent.

    `sent_until` is in Unix milliseconds, and None before the first export.
    """

    def __init__(self, path: str) -> None:
        self.path = os.path.abspath(path)
        self.sent_until: int | None = None
        self.destination: str | None = None
        try:
            make_folders(os.path.dirname(self.path))
            if locks.try_lock(f"{self.path}.lock") is None:  # held until the process ends
                raise UserError(f"another exporter is using {self.path}; give each its own --position-file")
            if os.path.exists(self.path):
                self._load()
        except OSError as error:
            raise UserError(
                f"cannot use {self.path}: {error.strerror}; choose another --position-file"
            ) from None

    def _load(self) -> None:
        with open(self.path, "rb", opener=open_file) as file:
            try:
                saved = json.loads(file.read(65536))
                if saved["version"] != VERSION or not 0 <= saved["sent_until_ms"] < 10**15:
                    raise ValueError
                self.sent_until, self.destination = int(saved["sent_until_ms"]), str(saved["destination"])
            except (ValueError, LookupError, TypeError, RecursionError):
                raise UserError(
                    f"{self.path} is not a position file of version {VERSION}; remove it to start afresh"
                ) from None

    def save(self, sent_until: int, destination: str) -> None:
        # Remembered first, so that a full disk does not make this process repeat itself.
        self.sent_until, self.destination = sent_until, destination
        saved = {"version": VERSION, "sent_until_ms": sent_until, "destination": destination}
        try:
            replace_file(self.path, json.dumps(saved).encode(), durable=True)
        except OSError as error:
            raise UserError(f"cannot write {self.path}: {error.strerror}") from None
