"""Where the archive is, for `configure` and `diagnose` as well as for the reports."""

from __future__ import annotations

import os
from collections.abc import Callable

ARCHIVE_KNOB = "GPU_MONITOR_ARCHIVE"
MANIFEST = "manifest.json"


def configured_archive(knob: Callable[[str], str | None]) -> str | None:
    """The archive's folder by HTCondor's configuration.

    It is outside SPOOL, so that condor_preen never deletes it.
    """
    local = knob("LOCAL_DIR")
    return knob(ARCHIVE_KNOB) or (local and os.path.join(local, "lib/condor/gpu_archive"))
