"""Who may read a file, by its mode or on Windows by its access list."""

import re
import sys

from mag.system.accounts import own_uid


def is_private(path):
    if sys.platform != "win32":
        return not path.stat().st_mode & 0o077
    import ctypes

    from mag.system import win32

    descriptor, text, size = ctypes.create_string_buffer(4096), ctypes.c_wchar_p(), ctypes.c_ulong()
    win32.GetFileSecurity(str(path), 4, descriptor, 4096, ctypes.byref(size))
    as_text = ctypes.windll.advapi32.ConvertSecurityDescriptorToStringSecurityDescriptorW
    assert as_text(descriptor, 1, 4, ctypes.byref(text), None)
    allowed = set(re.findall(r"\(A;.*?;;;(.+?)\)", text.value))
    return bool(allowed) and allowed <= {own_uid(), "SY", "BA", "LA"}
