"""The calls to Windows that the standard library does not wrap. Only Windows imports this."""

import ctypes
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

assert sys.platform == "win32"

import msvcrt  # noqa: E402
from ctypes.wintypes import BOOL, DWORD, HANDLE, LPCWSTR, LPVOID  # noqa: E402

READ, WRITE = 0x8000_0000, 0x4000_0000  # GENERIC_READ, GENERIC_WRITE
APPEND = 0x0012_0194  # FILE_GENERIC_WRITE and FILE_READ_ATTRIBUTES, less FILE_WRITE_DATA
CREATE_NEW, OPEN_EXISTING, OPEN_ALWAYS = 1, 3, 4
_SHARE_ALL = 7  # others may read, write, rename and delete, as on POSIX
_INVALID_HANDLE = HANDLE(-1).value

_kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)
_advapi32 = ctypes.WinDLL("advapi32", use_last_error=True)
_SIZE = ctypes.c_size_t


class SecurityAttributes(ctypes.Structure):
    """SECURITY_ATTRIBUTES: who may use an object that is being made."""

    _fields_ = (("size", DWORD), ("descriptor", LPVOID), ("inherited", BOOL))


class Overlapped(ctypes.Structure):
    """OVERLAPPED, which tells a read or a write its offset."""

    _fields_ = (("internal", _SIZE * 2), ("offset", ctypes.c_uint64), ("event", HANDLE))


def _bind(function: Any, result: Any, *arguments: Any) -> Callable[..., Any]:
    """The call lets go of the GIL, and raises `OSError` where it fails."""

    def check(answer: Any, *_: object) -> Any:
        if not answer or answer == _INVALID_HANDLE:
            raise ctypes.WinError(ctypes.get_last_error())
        return answer

    function.restype, function.argtypes, function.errcheck = result, arguments, check
    bound: Callable[..., Any] = function
    return bound


_k, _a = _kernel32, _advapi32
CloseHandle = _bind(_k.CloseHandle, BOOL, HANDLE)
CreateDirectory = _bind(_k.CreateDirectoryW, BOOL, LPCWSTR, LPVOID)
CreateEvent = _bind(_k.CreateEventW, HANDLE, LPVOID, BOOL, BOOL, LPCWSTR)
CreateFile = _bind(_k.CreateFileW, HANDLE, LPCWSTR, DWORD, DWORD, LPVOID, DWORD, DWORD, HANDLE)
GetFileInformation = _bind(_k.GetFileInformationByHandleEx, BOOL, HANDLE, DWORD, LPVOID, DWORD)
GetVolumeInformation = _bind(
    _k.GetVolumeInformationByHandleW, BOOL, HANDLE, LPVOID, DWORD, *[LPVOID] * 4, DWORD
)
OpenEvent = _bind(_k.OpenEventW, HANDLE, DWORD, BOOL, LPCWSTR)
OpenProcess = _bind(_k.OpenProcess, HANDLE, DWORD, BOOL, DWORD)
PrefetchVirtualMemory = _bind(_k.PrefetchVirtualMemory, BOOL, HANDLE, _SIZE, LPVOID, DWORD)
ReadFile = _bind(_k.ReadFile, BOOL, HANDLE, LPVOID, DWORD, LPVOID, LPVOID)
SetEvent = _bind(_k.SetEvent, BOOL, HANDLE)
VirtualAlloc = _bind(_k.VirtualAlloc, LPVOID, LPVOID, _SIZE, DWORD, DWORD)
VirtualFree = _bind(_k.VirtualFree, BOOL, LPVOID, _SIZE, DWORD)
VirtualUnlock = _bind(_k.VirtualUnlock, BOOL, LPVOID, _SIZE)
WriteFile = _bind(_k.WriteFile, BOOL, HANDLE, LPVOID, DWORD, LPVOID, LPVOID)

ConvertSidToString = _bind(_a.ConvertSidToStringSidW, BOOL, LPVOID, LPVOID)
ConvertStringToDescriptor = _bind(
    _a.ConvertStringSecurityDescriptorToSecurityDescriptorW, BOOL, LPCWSTR, DWORD, LPVOID, LPVOID
)
GetFileSecurity = _bind(_a.GetFileSecurityW, BOOL, LPCWSTR, DWORD, LPVOID, DWORD, LPVOID)
GetTokenInformation = _bind(_a.GetTokenInformation, BOOL, HANDLE, DWORD, LPVOID, DWORD, LPVOID)
OpenProcessToken = _bind(_a.OpenProcessToken, BOOL, HANDLE, DWORD, LPVOID)
SetFileSecurity = _bind(_a.SetFileSecurityW, BOOL, LPCWSTR, DWORD, LPVOID)

# These two answer 0 where they succeed.
LocalFree = ctypes.WINFUNCTYPE(LPVOID, LPVOID)(("LocalFree", _k))
WaitForSingleObject = ctypes.WINFUNCTYPE(DWORD, HANDLE, DWORD)(("WaitForSingleObject", _k))


def open_file(
    path: Path,
    access: int,
    how: int = OPEN_EXISTING,
    security: SecurityAttributes | None = None,
    flags: int = 0,
) -> int:
    """A descriptor. Unlike that of `os.open`, it keeps nobody from renaming or deleting."""
    try:
        attributes = security and ctypes.byref(security)
        handle = CreateFile(str(path), access, _SHARE_ALL, attributes, how, flags, None)
    except OSError as error:
        error.filename = str(path)
        raise
    return msvcrt.open_osfhandle(handle, os.O_NOINHERIT)
