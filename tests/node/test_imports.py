"""What the resident processes import, since their memory is mostly modules."""

import subprocess
import sys

from tests.support.cache import CHECKOUT

OURS = "condor_gpu_monitor"
# A deferred module has no spec.
START = f"""
import os, sys
sys.path[:] = {[str(CHECKOUT), *sys.path]!r}
def report():
    print(*(name for name, it in sys.modules.items() if getattr(it, "__spec__", 0)), file=sys.__stdout__)
    sys.exit()
"""
# With no stdout, it stops just before it would read its configuration.
MONITOR = """
from condor_gpu_monitor.cli import main
sys.stdout = None
try:
    main._dispatch([])
except main.UserError:
    import condor_gpu_monitor.node.monitor.service
"""
# With no requests, it exits just before it would load the sources.
WORKER = """
from condor_gpu_monitor.node.sampling import worker
os._exit = lambda _: (list(map(__import__, worker.devices.SOURCES.values())), report())
worker.main(0, 0, 1)
"""
# From Python 3.14 on, a class's first use imports more.
TYPING = "import collections.abc, typing; typing.NamedTuple('A', [('a', 'int')])\n"
CTYPES = "import ctypes; type('B', (ctypes.Structure,), {'_fields_': []})\n"


def loaded_by(script):
    command = sys.executable, "-I", "-S", "-c", f"{START}{script}\nreport()"
    return set(subprocess.check_output(command, input="", text=True).split())


def libraries_beyond(allowed, loaded):
    """`allowed` is a script, since what a library imports in turn differs between Pythons."""
    return {name for name in loaded - loaded_by(f"import __future__\n{allowed}") if not name.startswith(OURS)}


def ours_under(packages, loaded):
    prefixes = tuple(f"{OURS}.{name}." for name in packages.split())
    return {name for name in loaded if f"{name}.".startswith(prefixes)}


def test_the_monitor_loads_no_driver_and_nothing_for_other_commands():
    loaded = loaded_by(MONITOR)
    assert f"{OURS}.node.store.recorder" in loaded and "locale" not in loaded
    allowed = "_pickle, _socket, array, binascii, fcntl, gc, importlib, json, pwd, sqlite3, subprocess, zlib"
    assert not libraries_beyond(f"{TYPING}import math, {allowed}", loaded)
    assert not ours_under(
        "admin leases pool cli.node common.inputs common.tables node.exporters node.devices.nvidia "
        "node.monitor.quarantine.controller node.monitor.stock node.store.history",
        loaded,
    )


def test_the_worker_loads_only_what_every_node_needs():
    loaded = loaded_by(WORKER)
    assert "sysconfig" not in loaded
    allowed = "_pickle, errno, faulthandler, fcntl, importlib, select, signal, string, threading"
    assert libraries_beyond(f"{TYPING}{CTYPES}import {allowed}", loaded) == {"pynvml"}
    assert not ours_under(
        "cli common.attributes common.reasons node.accounting node.monitor node.runtime "
        "node.devices.amd.board node.devices.intel.board node.devices.nvidia.dcgm",
        loaded,
    )


def test_the_courier_loads_only_modules_in_c():
    loaded = loaded_by(f"import {OURS}.courier")
    assert not libraries_beyond("import _socket, errno, fcntl, pwd, select", loaded)
