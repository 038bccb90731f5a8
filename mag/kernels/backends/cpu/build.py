"""Compiles the C kernels for one instruction set, and keeps the result in the cache."""

from __future__ import annotations

import errno
import hashlib
import importlib.util
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from dataclasses import astuple, dataclass, replace
from pathlib import Path
from typing import get_args

from filelock import FileLock

from mag import paths
from mag.errors import MagError
from mag.hardware import vector_units
from mag.kernels.backends.sources import source_files
from mag.kernels.ir import control
from mag.kernels.ir.compact import Compact
from mag.kernels.ir.ops import CONV_RING
from mag.kernels.ir.ops.expression import Function
from mag.kernels.ir.weights import BF16, F16, F32, SUPER_GROUP, WEIGHT_LAYOUTS, Layout
from mag.kernels.memory.expert_worker import MOST_PAIRS, MOST_ROWS, MailField
from mag.system import toolchain
from mag.system.packages import install_command

SOURCES = Path(__file__).with_name("c")
LAYOUTS = tuple(dict.fromkeys((F32, F16, BF16, *WEIGHT_LAYOUTS)))  # as C numbers them
FUNCTIONS = ("operand", "number", *get_args(Function))  # likewise
_FLAGS = ("-std=gnu11", "-O2", "-ffp-contract=fast", "-fno-math-errno", "-fno-strict-aliasing")
_AVX2 = ("-mavx2", "-mfma", "-mf16c")
_AVX512 = (*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mavx512vnni")


@dataclass(frozen=True)
class InstructionSet:
    """A kind of vector unit that the C kernels can be built for."""

    name: str
    unit: str | None  # what `vector_units` must list
    lanes: int  # floats to a vector
    flags: tuple[str, ...]
    block_bytes: int = 48  # `BLOCK_BYTES` of c/rows.c

    @property
    def panel(self) -> int:
        """Rows of a matrix that are packed side by side."""
        return 2 * self.lanes


INSTRUCTION_SETS = {  # fastest first
    isa.name: isa
    for isa in (
        InstructionSet("avx512", "avx512_vnni", 16, ("-DUSE_AVX512", *_AVX512)),
        InstructionSet("avx2", "avx2", 8, ("-DUSE_AVX2", *_AVX2)),
        InstructionSet("dotprod", "dotprod", 4, ("-DUSE_NEON", "-march=armv8.2-a+dotprod")),
        InstructionSet("neon", "neon", 4, ("-DUSE_NEON",)),
        InstructionSet("plain", None, 4, ()),
    )
}


def runnable() -> list[str]:
    """The instruction sets that this CPU has, fastest first."""
    units = (*vector_units(), None)
    return [name for name, isa in INSTRUCTION_SETS.items() if isa.unit in units]


def unlisted_sources() -> list[Path]:
    """The files that library.c does not include. Each holds its kernels and their records."""
    listed = re.findall(r'#include "(.+)"', (SOURCES / "library.c").read_text("utf-8"))
    known = {SOURCES / name for name in ("library.c", "entry.c", *listed)}
    return [path for path in source_files(SOURCES, ".c") if path not in known]


def kernels_in(sources: Iterable[Path]) -> list[str]:
    """A kernel is a function `run_Name(Pool *, const Name *)`."""
    pattern = re.compile(r"^static void run_(\w+)\(Pool \*\w+, const \1 \*", re.MULTILINE)
    return sorted(name for source in sources for name in pattern.findall(source.read_text("utf-8")))


def flags(isa: InstructionSet) -> list[str]:
    """The compiler's options, which also give C the constants that Python defines."""
    sizes = ("PAGE_TOKENS", "ROW_FIELDS", "SESSION_FIELDS", "MAX_STOPS")
    marks = ("PREVIOUS", "NOTHING", "NOT_FINITE")
    constants: dict[str, object] = {name: getattr(control, name) for name in (*sizes, *marks)}
    constants |= {"CONV_RING": CONV_RING, "SUPER_GROUP": SUPER_GROUP}
    constants |= {"MAIL_MOST_ROWS": MOST_ROWS, "MAIL_MOST_PAIRS": MOST_PAIRS}
    for fields in (control.PlanField, control.BatchField, control.SessionField, MailField):
        prefix = fields.__name__.removesuffix("Field").upper()
        constants |= {f"{prefix}_{field.name}": field.value for field in fields}
    constants |= {f"FUNCTION_{name.upper()}": i for i, name in enumerate(FUNCTIONS)}
    constants["KERNELS"] = "".join(f"X({name})" for name in kernels_in(source_files(SOURCES, ".c")))
    constants["QUANTISED_LAYOUTS"] = "".join(
        f"X({number},{_fields(it)})" for number, it in enumerate(LAYOUTS) if it.quantised
    )
    return [*_FLAGS, *isa.flags, *(f"-D{name}={value}" for name, value in constants.items())]


def build(isa: InstructionSet, *, afresh: bool = False) -> Path:
    """The shared library. Its name stands for the source, the options and the compiler."""
    compiler, version = find_compiler()
    options = flags(isa)
    if "ziglang" in compiler:  # which builds for this very CPU unless told, and has its own names
        options = [option for option in options if not option.startswith("-march")]
        options.append("-mcpu=baseline" + "+dotprod" * (isa.name == "dotprod"))
    digest = hashlib.sha256(
        repr((version, options, platform.machine(), platform.system())).encode()
    )
    for source in source_files(SOURCES, ".c", ".h"):
        digest.update(source.read_bytes())
    name = f"cpu-{isa.name}-{digest.hexdigest()[:16]}{toolchain.LIBRARY_SUFFIX}"
    library = paths.cache_dir() / "kernels" / name
    if not afresh and _is_whole(library):
        return library
    try:
        library.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(library.with_suffix(".lock")):
            if afresh or not _is_whole(library):
                _compile([*compiler, *options], library)
    except OSError as error:
        raise MagError(
            f"cannot write compiled kernels to {library.parent}: {paths.trouble(error)}, "
            "or set MAG_HOME to another folder"
        ) from error
    return library


def _is_whole(library: Path) -> bool:
    """Loading a library that is cut short or overwritten can kill the process."""
    try:
        return library.with_suffix(".sha256").read_bytes() == _checksum(library.read_bytes())
    except OSError:
        return False


def _checksum(content: bytes) -> bytes:
    return hashlib.sha256(content).hexdigest().encode()


def _fields(layout: Layout) -> str:
    """A `Layout` of c/layout.c. A table's values are lifted until they are unsigned codes."""
    span, zero, halves = layout.bits, layout.zero, [0, 0]
    if table := layout.table:
        span = (max(table) - min(table)).bit_length()
        zero = 128 if span == 8 else -min(table)
        codes = bytes(value + zero for value in table)
        halves = [int.from_bytes(half, "little") for half in (codes[:8], codes[8:])]
    numbers = (layout.bits, span, layout.group, zero, layout.has_minimum, layout.two_level)
    c = layout.compact or Compact(0, 0)
    own = replace(c, factor=round(8 * c.factor))
    compact = ",".join(str(n) for n in astuple(own) if not isinstance(n, str))
    return ",".join([*(f"{n:d}" for n in numbers), *map(hex, halves), f"{{{compact}}}"])


def _compile(command: list[str], library: Path) -> None:
    """In a folder of its own, since the compiler of a mag that was killed runs on."""
    with tempfile.TemporaryDirectory(prefix="mag-") as folder:
        made = Path(folder, library.name)
        linking = ["-o", str(made), *toolchain.LINK_FLAGS]
        unit = Path(folder, "all.c")
        names = [path.relative_to(SOURCES).as_posix() for path in unlisted_sources()]
        includes = (f'#include "{name}"\n' for name in ("library.c", *names, "entry.c"))
        unit.write_text("".join(includes), "utf-8")
        result = _run([*command, f"-I{SOURCES}", str(unit), *linking])
        content = made.read_bytes() if made.exists() and not result.returncode else None
    if content is None:
        if os.strerror(errno.ENOSPC) in result.stdout:
            raise MagError(
                f"{made.parents[1]} has no room to compile the CPU kernels in: "
                "free some of that disk, or set TMPDIR to another folder"
            )
        log = library.with_suffix(".log")
        log.write_text(f"{shlex.join(result.args)}\n{result.stdout}", "utf-8")
        lines = result.stdout.splitlines()
        cause = next((line for line in lines if "error" in line), f"status {result.returncode}")
        raise MagError(
            f"{command[0]} could not compile the CPU kernels ({cause.strip()[-160:]}): "
            f"see {log}, or set CC to GCC 9 or Clang 10 or later"
        )
    paths.write_atomically(library, content)
    paths.write_atomically(library.with_suffix(".sha256"), _checksum(content))


def find_compiler() -> tuple[list[str], str]:
    """Its command, and what it says of its version."""
    if chosen := os.environ.get("CC", "").strip():
        try:
            command = toolchain.split_command(chosen)
        except ValueError:
            command = [chosen]
        if not shutil.which(command[0]):
            raise MagError(f"CC is {chosen!r}, which is not a program: name a C compiler there")
    elif found := next(filter(shutil.which, toolchain.USUAL_COMPILERS), None):
        command = [found]
    elif importlib.util.find_spec("ziglang"):
        command = [sys.executable, "-m", "ziglang", "cc"]
    else:
        raise MagError(f"the CPU kernels need a C compiler: run {install_command('ziglang')}")
    return command, _run([*command, "--version"]).stdout


def _run(command: list[str]) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
            check=False,
        )
    except OSError as error:
        raise MagError(f"cannot run the C compiler {command[0]}: {error.strerror}") from error
