"""Tuning keys of version 1, which spelled out the names that classes and fields then had.

Version 2 has an op's tag and its fields' places instead. Products have since taken in formulas, so
their old results are known by their matrices alone.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import TypeVar

T = TypeVar("T")
_V1 = {  # by class: its tag, and its fields in order
    "Scaling": ("rms", "weight eps group"),
    "Filter": ("conv1d", "weight bias activation"),
    "Store": ("kv", "heads head_dim window"),
    "Columns": ("slice", "x first count"),
    "Embed": ("embedding", "out table scale ids"),
    "Join": ("concat", "out parts"),
    "Attention": ("attention", "out q k v store scale frequencies q_scaling k_scaling gate sight"),
    "Append": ("append-kv", "k v store frequencies k_scaling"),
    "Conv": ("short-conv", "out x filter gate"),
    "Delta": ("gated-delta-rule", "out qkv z alpha beta decay bias scaling key_heads tiled filter"),
    "Scan": ("selective-scan", "out xbc z step decay bias skip groups filter"),
    "Blend": ("dynamic-conv", "out x base change"),
    "Last": ("gather-row", "out x row"),
    "Pick": ("argmax", "out logits bonus among"),
}
_WORDS = {
    name: (tag, {field: str(place) for place, field in enumerate(fields.split())})
    for name, (tag, fields) in _V1.items()
}
_TOKEN = re.compile(r"(?<![\w-])([\w-]+)([(=])|\)")
_MATRIX = re.compile(r"\w+\[\d+(?:x\d+)+\]")


def with_aliases(results: Mapping[str, T]) -> dict[str, T]:
    """Each product's result of version 1 is then also under the `alias_of` today's key for it."""
    older = (key for key in results if key.partition(" ")[2].startswith(("Linear(", "Experts(")))
    return {**{alias_of(key): results[key] for key in reversed([*older])}, **results}


def alias_of(key: str) -> str:
    """Its step, its kind of op and its matrices."""
    return " ".join([key.partition("(")[0].lower(), *_MATRIX.findall(key), "v1"])


def from_v1(key: str) -> str:
    """The keys of products are kept. So are those of a step's fusions, which are chosen anew."""
    nesting: list[dict[str, str]] = []

    def translate(token: re.Match[str]) -> str:
        if token[2] == "(":
            name, fields = _WORDS[token[1]]
            nesting.append(fields)
            return f"{name}("
        if token[2] == "=":
            return f"{nesting[-1][token[1]]}="
        nesting.pop()
        return ")"

    try:
        return _TOKEN.sub(translate, key)
    except LookupError:
        return key
