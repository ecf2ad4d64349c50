"""Things that tests build once and keep, outside the checkout."""

import fcntl
import hashlib
import os
import shutil
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]
CACHE = Path(os.environ.get("TEST_CACHE", f"/var/tmp/condor_gpu_monitor-tests-{os.getuid()}"))


def digest(files):
    summary = hashlib.sha256()
    for file in sorted(files):
        summary.update(file.name.encode() + file.read_bytes())
    return summary.hexdigest()[:12]


def cached(name, build):
    """The folder `name` of the cache, which `build(folder)` fills if it isn't there."""
    CACHE.mkdir(parents=True, exist_ok=True)
    folder, unfinished = CACHE / name, CACHE / f"{name}.unfinished"
    with open(CACHE / f"{name}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            shutil.rmtree(unfinished, ignore_errors=True)
            unfinished.mkdir()
            build(unfinished)
            unfinished.rename(folder)
    os.utime(folder)
    return folder
