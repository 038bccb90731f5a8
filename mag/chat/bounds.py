"""Whether JSON from a client is too deep or has too many parts."""

MAX_DEPTH = 64
_SLICE = 1 << 18  # bytes


def too_deep(value: object) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        nested = [v for v in level if isinstance(v, dict | list)]
        if not nested:
            return False
        level = [item for v in nested for item in (v.values() if isinstance(v, dict) else v)]
    return True


def too_many(text: bytes, values: int, containers: int) -> bool:
    """Counts commas and opening brackets outside strings.

    Parsing never lets go of the GIL, and millions of small values make it take seconds.
    """
    if text.count(b",") < values and _opened(text) <= containers:
        return False
    inside, carried = 0, b""  # in a string; a backslash that escapes the next slice's start
    for start in range(0, len(text), _SLICE):
        part = (carried + text[start : start + _SLICE]).replace(b"\\\\", b"")
        carried = b"\\" if part.endswith(b"\\") else b""
        pieces = part.replace(b'\\"', b"").split(b'"')
        bare, inside = b"".join(pieces[inside::2]), (inside + len(pieces) - 1) % 2
        values, containers = values - bare.count(b","), containers - _opened(bare)
        if values <= 0 or containers < 0:
            return True
    return False


def _opened(text: bytes) -> int:
    return text.count(b"{") + text.count(b"[")
