"""Tuning keys of version 1, which spelled out the names that classes and fields then had.

Version 2 has an op's tag and its fields' places instead. The table is history, and never changes.
"""

from __future__ import annotations

import re

_V1 = {  # by class: its tag, and its fields in order
    "Scaling": ("rms", "weight eps group"),
    "Filter": ("conv1d", "weight bias activation"),
    "Store": ("kv", "heads head_dim window"),
    "Columns": ("slice", "x first count"),
    "Product": ("gemm", "out weight scale up residual gate activation"),
    "Embed": ("embedding", "out table scale ids"),
    "Norm": ("norm", "out x scaling"),
    "Activate": ("act-and-mul", "out x activation up"),
    "Softcap": ("softcap", "out x limit"),
    "Add": ("residual-add", "out residual x scale gate gain scaling"),
    "Join": ("concat", "out parts"),
    "Linear": ("linear", "x products scaling out_scaled route"),
    "Route": ("top-k-router", "out_ids out_weights logits score bias gains scale eps"),
    "Experts": ("experts", "out x ids weights gate up down scale residual activation"),
    "Attention": ("attention", "out q k v store scale frequencies q_scaling k_scaling gate sight"),
    "Append": ("append-kv", "k v store frequencies k_scaling"),
    "Conv": ("short-conv", "out x filter gate"),
    "Delta": ("gated-delta-rule", "out qkv z alpha beta decay bias scaling key_heads tiled filter"),
    "Scan": ("selective-scan", "out xbc z step decay bias skip groups filter"),
    "Blend": ("dynamic-conv", "out x base change"),
    "Last": ("gather-row", "out x row"),
    "Pick": ("argmax", "out logits bonus among"),
}
_Words = dict[str, tuple[str, dict[str, str]]]
_UP: _Words = {
    name: (tag, {field: str(place) for place, field in enumerate(fields.split())})
    for name, (tag, fields) in _V1.items()
}
_DOWN: _Words = {
    tag: (name, {place: field for field, place in places.items()})
    for name, (tag, places) in _UP.items()
}
_TOKEN = re.compile(r"(?<![\w-])([\w-]+)([(=])|\)")


def from_v1(key: str) -> str:
    """A key that names no op is kept. So is that of a step's fusions, which holds a digest."""
    return _translated(key, _UP)


def to_v1(key: str) -> str:
    """For finding such digests. The key of an op that version 1 could not describe is kept."""
    return _translated(key, _DOWN)


def _translated(key: str, words: _Words) -> str:
    nesting: list[dict[str, str]] = []

    def translate(token: re.Match[str]) -> str:
        if token[2] == "(":
            name, fields = words[token[1]]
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
