"""`archive serve`, which condor_master keeps running. Each update is a process of its own."""

from __future__ import annotations

import argparse
import contextlib
import itertools
import os
import signal
import subprocess
import sys
import time

import classad2
import htcondor2

from condor_gpu_monitor.common.archive_folder import ARCHIVE_KNOB
from condor_gpu_monitor.common.host import files
from condor_gpu_monitor.common.host.python import module_command
from condor_gpu_monitor.common.names import same_machine
from condor_gpu_monitor.pool.ads.queries import knob

PERIOD = 300
# Just after a boot, the pool's daemons may need this long to answer.
FIRST_PAUSE, FIRST_RETRY = 5, 60


def _tell_master_alive() -> None:
    """Sends a keep-alive message that lasts for years. Without one, condor_who says that nothing is ready."""
    with contextlib.suppress(Exception), open(htcondor2.param["MASTER_ADDRESS_FILE"]) as file:
        master = classad2.ClassAd({"MyAddress": file.readline().strip()})
        htcondor2.send_alive(master, os.getpid(), 10 * 365 * 86400)


def serve(arguments: argparse.Namespace) -> int:
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    for number in signal.SIGQUIT, signal.SIGTERM:
        signal.signal(number, lambda *_: sys.exit())
    if os.environ.get("CONDOR_INHERIT"):
        _tell_master_alive()
    update = module_command("condor_gpu_monitor", "archive", "update")
    time.sleep(FIRST_PAUSE)
    for count in itertools.count():
        began = time.monotonic()
        htcondor2.reload_config()
        host, log = knob(f"{ARCHIVE_KNOB}_HOST"), knob("GPU_ARCHIVE_LOG")
        output, has_failed = f"{host} keeps the archive\n".encode(), False
        if not host or same_machine(host, knob("FULL_HOSTNAME") or ""):
            done = subprocess.run(update, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
            output, has_failed = done.stdout, bool(done.returncode)
        with contextlib.suppress(OSError):
            files.save_output(log or "/dev/stdout", f"{time.ctime()}\n".encode() + output)
        pause = FIRST_RETRY if has_failed and not count else PERIOD
        time.sleep(max(began + pause - time.monotonic(), FIRST_PAUSE))
    return 0
