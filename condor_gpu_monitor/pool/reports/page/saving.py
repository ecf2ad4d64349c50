"""Writing a page to its file."""

from __future__ import annotations

from condor_gpu_monitor.common.errors import UserError
from condor_gpu_monitor.common.host.files import save_output


def save_page(path: str, page: str) -> None:
    """A web server never sees half a page. An older file's mode stays, and a new one's follows the umask."""
    try:
        save_output(path, page.encode(errors="backslashreplace"))
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}") from None
