"""Reading /proc and /sys, where any file may be missing, forbidden or oddly filled."""

from pathlib import Path

from mag.system import host

ROOT = host.ROOT  # functions take a `root`, so that a made-up machine can stand in for this one


def text(path: Path) -> str | None:
    try:
        return path.read_text("utf-8", errors="replace").strip()
    except OSError:
        return None


def integer(path: Path) -> int | None:
    try:
        return int(text(path) or "")
    except ValueError:
        return None


def first(folder: Path, *patterns: str) -> int | None:
    """The number in the first of these files that has one."""
    paths = (path for pattern in patterns for path in sorted(folder.glob(pattern)))
    return next((value for value in map(integer, paths) if value is not None), None)


def counters(path: Path) -> dict[str, int]:
    """Lines of `name value`, as in memory.stat, or `[Node 0] name: value kB`, given in bytes."""
    found = {}
    for line in (text(path) or "").splitlines():
        words = line.split()
        scale = 1024 if words[-1:] == ["kB"] and words.pop() else 1
        if len(words) >= 2 and words[-1].isdecimal():
            found[words[-2].rstrip(":")] = int(words[-1]) * scale
    return found


def cpu_list(path: Path) -> frozenset[int]:
    """A list such as `0-3,8`."""
    cpus: set[int] = set()
    for part in (text(path) or "").split(","):
        first, _, last = part.partition("-")
        if first.isdecimal() and (last or first).isdecimal():
            cpus.update(range(int(first), int(last or first) + 1))
    return frozenset(cpus)


def numbered(folder: Path, prefix: str) -> dict[int, Path]:
    """Entries such as cpu0 and cpu1, in the order of their numbers."""
    names = ((entry.name.removeprefix(prefix), entry) for entry in folder.glob(f"{prefix}*"))
    return dict(sorted((int(number), entry) for number, entry in names if number.isdecimal()))
