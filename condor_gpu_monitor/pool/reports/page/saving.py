"""Writing a page to its file."""

from __future__ import annotations

import os

from condor_gpu_monitor.common.errors import UserError
from condor_gpu_monitor.common.host.files import replace_file


def save_page(path: str, page: str) -> None:
    """A web server never sees half a page. An older file's mode stays, and a new one's follows the umask."""
    content = page.encode(errors="backslashreplace")
    try:
        if os.path.exists(path) and not os.path.isfile(path):
            with open(path, "wb") as device:
                device.write(content)
            return
        umask = os.umask(0)
        os.umask(umask)
        mode = os.stat(path).st_mode & 0o777 if os.path.exists(path) else 0o666 & ~umask
        replace_file(os.path.realpath(path), content, mode=mode)
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}") from None
