"""How each system builds a shared library from C."""

import os
import shlex
import sys

if sys.platform == "win32":
    # None, so zig builds: MinGW's GCC misaligns AVX vectors on the stack, and Clang needs MSVC.
    USUAL_COMPILERS: tuple[str, ...] = ()
    LIBRARY_SUFFIX, LINK_FLAGS = ".dll", ["-shared"]
else:
    USUAL_COMPILERS: tuple[str, ...] = ("cc", "gcc", "clang")
    LIBRARY_SUFFIX, LINK_FLAGS = ".so", ["-shared", "-fPIC", "-pthread", "-lm"]


def split_command(line: str) -> list[str]:
    """As a shell would, but a backslash that parts folders escapes nothing."""
    return shlex.split(line.replace("\\", "\\\\") if os.sep == "\\" else line)
