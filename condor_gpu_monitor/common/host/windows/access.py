"""Who owns a folder, and who may use it. Accounts go by their SIDs, since names differ by language."""

from __future__ import annotations

import ctypes
import os
import stat
import sys
from ctypes import byref, c_void_p, wintypes
from typing import NamedTuple

LOCAL_SERVICE, USERS = "S-1-5-19", "S-1-5-32-545"
READ, CHANGE = "0x1200a9", "0x1301bf"  # what Explorer calls "Read & execute" and "Modify"

assert sys.platform == "win32"

_SYSTEM, _ADMINISTRATORS = "S-1-5-18", "S-1-5-32-544"
_INSTALLER = "S-1-5-80-956008885-3418522649-1831038044-1853292631-2271478464"
_THE_OWNER = "S-1-3-0", "S-1-3-4"
_EVERYONE, _SIGNED_IN = "S-1-1-0", "S-1-5-11"
# To add or remove files, to delete it, to change its list or its owner, and the generic "write" and "all".
_WRITING = 0x2 | 0x4 | 0x40 | 0x10000 | 0x40000 | 0x80000 | 0x40000000 | 0x10000000
_RUNNING = 0x20 | 0x20000000 | 0x10000000
_FILE_OBJECT, _OWNER, _LIST, _NOT_INHERITED = 1, 0x1, 0x4, 0x80000000
_THIS_PROCESS, _TOKEN_QUERY, _TOKEN_USER = -1, 0x8, 1
_ALLOWS = 0

_advapi32 = ctypes.WinDLL("advapi32", use_last_error=True)
_kernel32 = ctypes.WinDLL("kernel32")


class _AccessEntry(ctypes.Structure):
    _fields_ = [
        ("kind", ctypes.c_ubyte),
        ("flags", ctypes.c_ubyte),
        ("size", wintypes.WORD),
        ("rights", wintypes.DWORD),
        ("account", wintypes.DWORD),  # the start of its SID
    ]


class Access(NamedTuple):
    owner: str
    rights: list[tuple[str, int]]  # what each account is allowed

    def strangers(self, *welcome: str) -> list[str]:
        """The accounts that may change the folder, other than administrators, this user and `welcome`."""
        writers = {self.owner, *(account for account, rights in self.rights if rights & _WRITING)}
        return sorted(writers - {_SYSTEM, _ADMINISTRATORS, _INSTALLER, *_THE_OWNER, _this_user(), *welcome})

    @property
    def is_open_to_services(self) -> bool:
        groups = LOCAL_SERVICE, USERS, _EVERYONE, _SIGNED_IN
        return any(account in groups and rights & _RUNNING for account, rights in self.rights)


def is_administrator() -> bool:
    return bool(ctypes.WinDLL("shell32").IsUserAnAdmin())


def is_link(path: str) -> bool:
    """Whether `path` is a link or a junction.

    Any user may make a junction, and `os.path.islink` misses it.
    """
    return bool(os.lstat(path).st_file_attributes & stat.FILE_ATTRIBUTE_REPARSE_POINT)


def access_to(path: str) -> Access:
    owner, entries, whole, entry = c_void_p(), c_void_p(), c_void_p(), ctypes.POINTER(_AccessEntry)()
    parts = byref(owner), None, byref(entries), None, byref(whole)
    _check(_advapi32.GetNamedSecurityInfoW(path, _FILE_OBJECT, _OWNER | _LIST, *parts), path)
    # A disk without access lists, such as a FAT one, is open to all.
    rights = [] if entries else [(_EVERYONE, _WRITING | _RUNNING)]
    index = 0
    while entries and _advapi32.GetAce(entries, index, byref(entry)):
        if entry.contents.kind == _ALLOWS:
            account = c_void_p(ctypes.addressof(entry.contents) + _AccessEntry.account.offset)
            rights.append((_sid_text(account), entry.contents.rights))
        index += 1
    found = Access(_sid_text(owner) if owner else _EVERYONE, rights)
    _kernel32.LocalFree(whole)
    return found


def restrict(folder: str, rights: dict[str, str]) -> None:
    """Restrict the folder and its contents to administrators, and to the accounts in `rights`."""
    allowed = {_SYSTEM: "FA", _ADMINISTRATORS: "FA", **rights}
    text = "D:P" + "".join(f"(A;OICI;{what};;;{account})" for account, what in allowed.items())
    whole, entries, unused = c_void_p(), c_void_p(), wintypes.BOOL()
    _need(_advapi32.ConvertStringSecurityDescriptorToSecurityDescriptorW(text, 1, byref(whole), None))
    _need(_advapi32.GetSecurityDescriptorDacl(whole, byref(unused), byref(entries), byref(unused)))
    parts = wintypes.DWORD(_LIST | _NOT_INHERITED)
    code = _advapi32.SetNamedSecurityInfoW(folder, _FILE_OBJECT, parts, None, None, entries, None)
    _kernel32.LocalFree(whole)
    _check(code, folder)


def account_name(sid: str) -> str:
    """The account's name, or the SID itself for an account without one."""
    account, name, domain = c_void_p(), ctypes.create_unicode_buffer(256), ctypes.create_unicode_buffer(256)
    _need(_advapi32.ConvertStringSidToSidW(sid, byref(account)))
    name_size, domain_size, kind = (byref(wintypes.DWORD(256)) for _ in range(3))
    _advapi32.LookupAccountSidW(None, account, name, name_size, domain, domain_size, kind)
    _kernel32.LocalFree(account)
    return name.value or sid


def _this_user() -> str:
    token, answer, size = wintypes.HANDLE(), (c_void_p * 32)(), wintypes.DWORD()
    _need(_advapi32.OpenProcessToken(wintypes.HANDLE(_THIS_PROCESS), _TOKEN_QUERY, byref(token)))
    _need(_advapi32.GetTokenInformation(token, _TOKEN_USER, answer, ctypes.sizeof(answer), byref(size)))
    _kernel32.CloseHandle(token)
    return _sid_text(c_void_p(answer[0]))


def _sid_text(account: c_void_p) -> str:
    text = wintypes.LPWSTR()
    _need(_advapi32.ConvertSidToStringSidW(account, byref(text)))
    sid = text.value or ""
    _kernel32.LocalFree(text)
    return sid


def _need(success: int) -> None:
    if not success:
        raise ctypes.WinError(ctypes.get_last_error())


def _check(code: int, path: str) -> None:
    if code:
        raise OSError(None, ctypes.FormatError(code), path, code)
