"""The rated memory bandwidth of cards whose drivers do not tell it."""

import re

_GB_A_SECOND = {
    "arc a380": 186,
    "arc a580": 512,
    "arc a750": 512,
    "arc a770": 512,  # some with 16 GB have 560
    "arc b570": 380,
    "arc b580": 456,
    "rx 6600": 224,
    "rx 6600 xt": 256,
    "rx 6650 xt": 280,
    "rx 6700 xt": 384,
    "rx 6750 xt": 432,
    "rx 6800": 512,
    "rx 6800 xt": 512,
    "rx 6900 xt": 512,
    "rx 6950 xt": 576,
    "rx 7600": 288,
    "rx 7600 xt": 288,
    "rx 7700 xt": 432,
    "rx 7800 xt": 624,
    "rx 7900 gre": 576,
    "rx 7900 xt": 800,
    "rx 7900 xtx": 960,
    "rx 9060 xt": 320,
    "rx 9070": 640,
    "rx 9070 xt": 640,
    "8060s": 256,  # Strix Halo, by its name and by its chip
    "gfx1151": 256,
}
_MODEL = re.compile(r"\b(?:arc [ab]\d+|rx \d+(?: xtx| xt| gre)?|\d+s|gfx\w+)\b")


def rated_bandwidth(name: str, chip: str | None = None) -> float | None:
    """Bytes a second. A laptop's variant, such as the RX 7600M, is another card."""
    words = re.sub(r"\((r|tm)\)", "", f"{name} {chip or ''}".lower())
    return next((1e9 * _GB_A_SECOND[m] for m in _MODEL.findall(words) if m in _GB_A_SECOND), None)
