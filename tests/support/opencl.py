"""Simulated OpenCL devices beneath Debian's real ICD loader. other_sim/opencl.c says how to describe them."""

import shutil
import subprocess
from pathlib import Path

from tests.support.cache import cached, digest

SOURCE = Path(__file__).parent / "other_sim/opencl.c"


def loader():
    return next(Path("/usr/lib").glob("*/libOpenCL.so.1"), None)


def install(folder, devices, seen_at=None):
    """Returns the environment that a process needs. `seen_at` is where that process finds `folder`."""

    def build(built):
        flags = ["-O2", "-Wall", "-Werror", "-shared", "-fPIC"]
        subprocess.run(["cc", *flags, "-o", built / "vendor.so", SOURCE], check=True)

    seen_at = seen_at or folder
    folder.mkdir(exist_ok=True)
    shutil.copy(cached(f"opencl-{digest([SOURCE])}", build) / "vendor.so", folder)
    shutil.copy(loader(), folder / "libOpenCL.so")
    (folder / "vendor.icd").write_text(f"{seen_at}/vendor.so\n")
    return {
        "LD_LIBRARY_PATH": str(seen_at),
        "OCL_ICD_VENDORS": str(seen_at),
        "SIMULATED_OPENCL": " ".join(devices),
    }
