"""Simulated NVIDIA GPUs: builds the C library in nvidia_sim/ and writes its journal.

The journal has a tab-separated line for each change, and times on CLOCK_BOOTTIME:

    driver  KEY=VALUE ...
    device  NUMBER  KEY=VALUE ...
    load    NUMBER  TIME PID KIND BUSY SM MIB MANAGED_MIB
    reset   NUMBER  TIME

A load line replaces that process's load on that device, and a KIND of -1 ends it.
"""

import hashlib
import os
import struct
import subprocess
import time
import uuid
from pathlib import Path
from typing import NamedTuple

from tests.support.cache import cached, digest

SOURCES = Path(__file__).parent / "nvidia_sim"

T4 = {"model": "Tesla T4", "memory": 15360, "reserve": 448}
A100 = {"model": "NVIDIA A100-SXM4-80GB", "memory": 81920, "reserve": 869}
H100 = {"model": "NVIDIA H100 80GB HBM3", "memory": 81559, "reserve": 479, "gpm": 1}

COMPUTE, GRAPHICS, MPS_CLIENT, MPS_SERVER = range(4)
GPU_IS_LOST, DRIVER_NOT_LOADED, VERSION_MISMATCH = 15, 9, 18
TIMEOUT, UNKNOWN_ERROR = 10, 999
XID_EVENT, GPU_UNAVAILABLE_EVENT = 0x8, 0x4000
IDLE_WATTS, BUSY_WATTS = 50, 250
SM_PER_BUSY = 0.5
USUAL_LATENCY = -1  # each call has its own
# Each profiling counter as a multiple of SM activity, and each link's MiB/s at full load.
COUNTERS = {
    "sm_activity": 1,
    "sm_occupancy": 0.5,
    "integer_activity": 0.1,
    "tensor_activity": 0.4,
    "dfma_activity": 0.05,
    "hmma_activity": 0.3,
    "imma_activity": 0.02,
    "bandwidth": 0.25,
    "fp64_activity": 0.15,
    "fp32_activity": 0.6,
    "fp16_activity": 0.35,
}
LINKS = {"pcie_tx": 200, "pcie_rx": 400, "nvlink_rx": 800, "nvlink_tx": 1600}


def sliced(board, *slices):
    """A board in MIG mode. A slice is its size in sevenths, or a dict of `Gpus.add_slice`'s arguments."""
    return {**board, "mig": 1, "slices": [s if isinstance(s, dict) else {"size": s} for s in slices]}


def binaries():
    """A folder with `gpu_load`, and the libraries of a `new` driver and of an `old` one (R470)."""

    def build(folder):
        compiler = ["cc", "-O2", "-Wall", "-Werror"]
        library = [file for file in SOURCES.glob("*.c") if file.name != "gpu_load.c"]
        for age, flags in ("new", []), ("old", ["-DOLD_DRIVER"]):
            (folder / age).mkdir()
            output = ["-shared", "-fPIC", "-fvisibility=hidden", "-o", folder / age / "libnvidia-ml.so.1"]
            subprocess.run([*compiler, *flags, *output, *library, "-lm", "-pthread"], check=True)
            (folder / age / "libcuda.so").symlink_to("libnvidia-ml.so.1")
        load = [SOURCES / "gpu_load.c", SOURCES / "world.c"]
        subprocess.run([*compiler, "-static", "-o", folder / "gpu_load", *load], check=True)

    return cached(f"nvidia-{digest(SOURCES.iterdir())}", build)


def boot_time():
    return time.clock_gettime(time.CLOCK_BOOTTIME)


class Meter(NamedTuple):
    """What all the driver's clients have used of it so far."""

    calls: int
    lock_seconds: float  # for which their calls held its lock
    cpu_seconds: float  # that they spent inside the simulated library


class Gpus:
    """A simulated machine. Devices are numbered: first the boards, then their slices.

    A board's keys are the fields of `struct device`, such as error=GPU_IS_LOST, hang=1, junk=1, silent=1
    (no samples while idle) and no_memory=1. The driver's include error, hang, clock ("epoch", "boot" or
    "opaque"), step (seconds added to that clock) and even=1 (per-process samples without sampling noise).
    A board's health has the names of our metrics, as in remap_failed=1 or clock_events=0x48.
    Its `memory_heat` is the degrees that its memory has above the usual.

    These keys of a board make it mislead, as real ones are reported to:

        stuck_since        from this time until its next context, it reads 100% busy
        module_watts       its energy counter has this much power of other chips in it
        energy_error       its energy counter is off by this part, as in -0.3
        energy_frozen_at   its energy counter stops at this time
        cached_identity    it gives its handle and UUID in spite of its `error`
        error_after_event  it has this `error` for a client from the moment that client reads an event
        hides_processes    the driver lists none of its processes, as those of another container
        empty_sizing       the call for the size of its per-process samples succeeds, with no rows
        fabric_state       and `fabric_status`, as NVML numbers them

    A negative `step` is a sample clock that lags. The driver's `late` delays the samples themselves.

    Calls queue for one lock, across all clients, and sleep for as long as real ones take (nvidia_sim/call.h).
    The driver's `latency` gives every call that many seconds instead, and `start_seconds` delays its start.
    A board's `delay` adds seconds to each of its calls, outside the lock, and `gpm_delay` to its GPM samples.
    """

    def __init__(self, folder, boards, old_driver=False, **driver):
        self.journal = Path(folder) / "journal"
        self.age = "old" if old_driver else "new"
        self.uuids = []
        self._xid_counts = {}
        for file, content in (self.journal, b""), (Path(f"{self.journal}.calls"), bytes(32)):
            file.write_bytes(content)
            file.chmod(0o666)
        version = "470.256.02" if old_driver else "590.48.01"
        usual = {"version": version, "clock": "epoch", "loaded": boot_time(), "latency": USUAL_LATENCY}
        self.set_driver(**{**usual, **driver})
        for number, board in enumerate(boards):
            # CUDA order, NVML order and minor numbers all differ.
            order = {"cuda": len(boards) - 1 - number, "minor": (number + 1) % len(boards)}
            fields = {key: value for key, value in board.items() if key != "slices"}
            defaults = {"parent": -1, "bus": 0x1A + number, "period": 1 / 6, "sm_scale": 1, **order}
            self._add(f"GPU-{self._fresh_uuid()}", {**defaults, **fields})
        self._boards = list(boards)
        for number, board in enumerate(boards):
            for position, piece in enumerate(board.get("slices", ())):
                # Every other index is a hole, while there is room.
                index = position * 2 if len(board["slices"]) <= 4 else position
                self.add_slice(number, **{"index": index, "gi": position + 3, **piece})

    def add_slice(self, parent, size, index, gi, ci=0, ci_size=None):
        ci_size = ci_size or size
        profile = ("" if ci_size == size else f"{ci_size}c.") + f"{size}g.{size * 10}gb"
        old = self.age == "old"
        name = f"MIG-{self.uuids[parent]}/{gi}/{ci}" if old else f"MIG-{self._fresh_uuid()}"
        model = "" if old else f"{self._boards[parent]['model']} MIG {profile}"
        place = {"parent": parent, "mig_index": index, "gi": gi, "ci": ci}
        sizes = {"gi_slices": size, "ci_slices": ci_size, "memory": size * 9984, "overhead": 13}
        return self._add(name, {"model": model, **place, **sizes})

    def set(self, number, **fields):
        self._write("device", number, *(f"{key}={value}" for key, value in fields.items()))

    def set_driver(self, **fields):
        self._write("driver", *(f"{key}={value}" for key, value in fields.items()))

    def reload_driver(self):
        self.set_driver(error=0, loaded=boot_time())

    def reset(self, number):
        """As `nvidia-smi -r` does. Remapped rows and a failure to remap are for life."""
        self._write("reset", number, boot_time())
        self.set(number, error=0, ecc=0, recovery_action=0, remap_pending=0)

    def stall(self, seconds):
        """Hold the driver's lock, as a large job does while it ends."""
        self.set_driver(stalled_until=boot_time() + seconds)

    def raise_xid(self, number, xid, event=XID_EVENT, instance=-1):
        """`instance` is the MIG GPU instance that the event names."""
        self._xid_counts[number] = self._xid_counts.get(number, 0) + 1
        self.set(number, xid=xid, event_type=event, event_gi=instance, xid_count=self._xid_counts[number])

    def load(self, number, busy, memory, pid=None, kind=COMPUTE, managed=0, since=None):
        """Give a live process, by default this one, a load. In a pool, run `gpu_load` instead."""
        values = (since or boot_time(), pid or os.getpid(), kind, busy, busy * SM_PER_BUSY, memory, managed)
        self._write("load", number, " ".join(map(str, values)))

    def unload(self, number, pid=None):
        self.load(number, 0, 0, pid, kind=-1)

    def short_id(self, number):
        """The id that HTCondor gives the device by default."""
        name = self.uuids[number]
        return name if name.startswith("MIG-") else name[:12]

    def view(self, name):
        """The same GPUs under another journal's name, whose clients have a lock and a meter of their own."""
        (self.journal.parent / name).symlink_to(self.journal.name)
        (self.journal.parent / f"{name}.calls").write_bytes(bytes(32))
        (self.journal.parent / f"{name}.calls").chmod(0o666)

    def meter(self, view="journal"):
        calls, lock, cpu = struct.unpack_from("QQQ", (self.journal.parent / f"{view}.calls").read_bytes())
        return Meter(calls, lock / 1e9, cpu / 1e9)

    def calls(self):
        return self.meter().calls

    def environment(self):
        """What a process outside a pool needs to see these GPUs."""
        return {"SIMULATED_GPUS": str(self.journal), "LD_LIBRARY_PATH": str(binaries() / self.age)}

    def _fresh_uuid(self):
        return uuid.UUID(bytes=hashlib.sha256(b"gpu %d" % len(self.uuids)).digest()[:16])

    def _add(self, name, fields):
        self.uuids.append(name)
        self.set(len(self.uuids) - 1, uuid=name, present=1, **fields)
        return len(self.uuids) - 1

    def _write(self, *cells):
        with self.journal.open("a") as journal:
            journal.write("\t".join(map(str, cells)) + "\n")
