"""Templates of our own that lay out a conversation as the published ones do, under their names.

They describe tools in other words. tests/chat/test_published.py compares the rest.
"""

from pathlib import Path

_EFFORT = """
{%- set effort = reasoning_effort | default('xhigh') %}
{%- set effort = 'medium' if enable_thinking is false else effort %}
{{- raise_exception('No such effort.') if effort not in ('low', 'medium', 'xhigh') }}
{%- set preamble = '' if effort == 'medium' else 'Effort is set to ' ~ effort ~ '.' %}"""


def _variant(family, first="", **values):
    settings = "".join(f"{{%- set {name} = {value!r} %}}" for name, value in values.items())
    return first.strip() + settings + Path(__file__).with_name(f"{family}.jinja").read_text()


LIKE_PUBLISHED = {
    "qwen3": _variant("qwen"),
    "qwen3.5": _variant("qwen", tags=True, python_scalars=True, opens_thought=True),
    "qwen3.5-small": _variant("qwen", tags=True, python_scalars=True),
    "qwen3.6": _variant("qwen", tags=True, opens_thought=True),
    "qwen3.8": _variant("qwen", _EFFORT, tags=True, opens_thought=True, keeps_thoughts=True),
    "nemotron3": _variant("nemotron", gap="\n"),
    "nemotron3.5": _variant("nemotron", gap=""),
    "gemma4": _variant("gemma", closes_thought=True),
    "gemma4-edge": _variant("gemma"),
    "glm4.6": _variant("glm", gap="\n"),
    "glm4.7": _variant("glm", gap=""),
    "minimax-m2": _variant("minimax"),
    "gpt-oss": _variant("harmony"),
    "devstral": _variant("mistral"),
    "lfm2.5": _variant("lfm", shows_calls=True),
    "lfm2.5-instruct": _variant("lfm"),
}
