"""Makes the folders of our tasks, and sees to it that no ordinary user can change what they run or read."""

from __future__ import annotations

import os
import sys

import condor_gpu_monitor
from condor_gpu_monitor.common.errors import UserError
from condor_gpu_monitor.common.host.windows import access, places
from condor_gpu_monitor.common.host.windows.access import CHANGE, LOCAL_SERVICE, READ, USERS

assert sys.platform == "win32"

_RIGHTS = {
    places.ROOT: {LOCAL_SERVICE: READ, USERS: READ},
    places.STATE: {LOCAL_SERVICE: CHANGE, USERS: READ},
    places.TASKS: {LOCAL_SERVICE: CHANGE, USERS: READ},
    places.PRIVATE: {LOCAL_SERVICE: READ},
}
_ADVICE = r"install Python for all users, and this package, under C:\Program Files"


def check_administrator() -> None:
    if not access.is_administrator():
        raise UserError("permission denied: run this in a terminal that was opened with Run as administrator")


def check_installation() -> None:
    for folder in sys.prefix, sys.base_prefix, os.path.dirname(condor_gpu_monitor.__path__[0]):
        found = access.access_to(folder)
        if strangers := found.strangers():
            raise UserError(
                f"{_names(strangers)} may change {folder}, and so could run code as LOCAL SERVICE; {_ADVICE}"
            )
        if not found.is_open_to_services:
            raise UserError(f"the tasks run as LOCAL SERVICE, which may not read {folder}; {_ADVICE}")


def make_folders() -> None:
    """Create and check our folders.

    Any user may make folders in ProgramData, and files in those, so what is there already can't be trusted.
    """
    for folder, rights in _RIGHTS.items():
        os.makedirs(folder, exist_ok=True)
        _check_own(folder)
        access.restrict(folder, rights)
        for name in os.listdir(folder):
            try:
                _check_own(os.path.join(folder, name))
            except FileNotFoundError:
                continue  # a running task's temporary file


def _check_own(path: str) -> None:
    if access.is_link(path):
        raise UserError(f"{path} is a link; remove it")
    if owners := access.access_to(path)._replace(rights=[]).strangers(LOCAL_SERVICE):
        raise UserError(f"{path} belongs to {_names(owners)}, who could change it; move it away")


def _names(accounts: list[str]) -> str:
    return ", ".join(map(access.account_name, accounts))
