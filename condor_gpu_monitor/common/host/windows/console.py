"""Sets up the Windows console."""

import ctypes
import msvcrt
import sys
from ctypes import wintypes

assert sys.platform == "win32"

_ESCAPES = 0x4


def allow_escapes() -> None:
    kernel32, mode = ctypes.WinDLL("kernel32"), wintypes.DWORD()
    console = wintypes.HANDLE(msvcrt.get_osfhandle(1))
    if kernel32.GetConsoleMode(console, ctypes.byref(mode)):
        kernel32.SetConsoleMode(console, mode.value | _ESCAPES)
