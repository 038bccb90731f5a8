"""The account that a process runs as."""

import os
import sys

Uid = int | str  # on Windows a SID, as text

if sys.platform == "win32":
    import ctypes
    from contextlib import ExitStack
    from functools import cache

    from mag.system import win32

    _QUERY_PROCESS, _QUERY_TOKEN, _TOKEN_USER = 0x1000, 8, 1

    @cache
    def own_uid() -> Uid:
        return uid_of(os.getpid())

    def uid_of(pid: int) -> Uid:
        """Raises `OSError` for most processes of other accounts."""
        token, sid, size = ctypes.c_void_p(), ctypes.c_wchar_p(), ctypes.c_ulong()
        user = (ctypes.c_void_p * 32)()  # a pointer to the SID, which follows it
        with ExitStack() as cleanup:
            process = win32.OpenProcess(_QUERY_PROCESS, False, pid)
            cleanup.callback(win32.CloseHandle, process)
            win32.OpenProcessToken(process, _QUERY_TOKEN, ctypes.byref(token))
            cleanup.callback(win32.CloseHandle, token)
            room = ctypes.sizeof(user)
            win32.GetTokenInformation(token, _TOKEN_USER, user, room, ctypes.byref(size))
            win32.ConvertSidToString(user[0], ctypes.byref(sid))
            cleanup.callback(win32.LocalFree, sid)
            return str(sid.value)

else:

    def own_uid() -> Uid:
        return os.geteuid()
