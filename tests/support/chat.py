"""Templates, tokenizers and tools for tests of chat and of the server."""

import json

from tokenizers import AddedToken, decoders, models, pre_tokenizers, trainers
from tokenizers import Tokenizer as Backend

from mag.chat import Tool
from mag.chat.events import Arguments, CallEnd, CallStart, Reasoning, Text
from mag.formats.tokenizer import Tokenizer

# Like Qwen3.6's: calls as tags, thinking opened by the prompt and dropped at the user's next turn.
THINKING_XML = r"""
{%- set ns = namespace(last_user=-1) %}
{%- for m in messages %}{% if m.role == 'user' %}{% set ns.last_user = loop.index0 %}{% endif %}
{%- endfor %}
{%- if ns.last_user < 0 %}{{ raise_exception('There is no user message.') }}{% endif %}
{%- if tools %}{{ '<|im_start|>tools\n' ~ (tools | tojson) ~ '<|im_end|>\n' }}{% endif %}
{%- for m in messages %}
  {%- if m.role == 'system' and not loop.first %}{{ raise_exception('System first.') }}{% endif %}
  {{- '<|im_start|>' + m.role + '\n' }}
  {%- if m.role == 'assistant' and loop.index0 > ns.last_user %}
    {{- '<think>\n' + m.reasoning_content | default('') + '\n</think>\n\n' }}
  {%- endif %}
  {{- m.content }}
  {%- for call in m.tool_calls %}
    {{- '\n' if m.content or not loop.first else '' }}
    {{- '<tool_call>\n<function=' + call.function.name + '>\n' }}
    {%- for key, value in call.function.arguments.items() %}
      {{- '<parameter=' + key + '>\n' }}{{ value if value is string else value | tojson }}
      {{- '\n</parameter>\n' }}
    {%- endfor %}
    {{- '</function>\n</tool_call>' }}
  {%- endfor %}
  {{- '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
  {{- '<|im_start|>assistant\n<think>\n' }}
  {%- if enable_thinking is false %}{{ '\n</think>\n\n' }}{% endif %}
{%- endif %}"""

SPECIAL = (
    *("<|endoftext|>", "<|im_start|>", "<|im_end|>", "<think>", "</think>", "<tool_call>"),
    *("</tool_call>", "<tool_response>", "</tool_response>", "<|tool_call|>", "<|turn>"),
    *("<turn|>", "<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>'),
    *("<|tool_call_start|>", "<|tool_call_end|>", "<|user|>", "<|assistant|>"),
    *("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>", "<|system|>", "<|observation|>"),
    *("<minimax:tool_call>", "</minimax:tool_call>", "]~b]", "[e~["),
    *("[TOOL_CALLS]", "[ARGS]", "[INST]", "[/INST]", "[TOOL_RESULTS]", "[/TOOL_RESULTS]"),
    *("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"),
    *("<|call|>", "<|return|>"),
)

READ = Tool(
    "read",
    "Read a file.",
    {
        "type": "object",
        "properties": {"path": {"type": "string"}, "line": {"type": ["integer", "null"]}},
        "required": ["path"],
    },
)
EDIT = Tool(
    "edit",
    "Change a file.",
    {
        "type": "object",
        "properties": {
            "text": {"type": "string"},
            "count": {"type": "integer", "minimum": 0},
            "all": {"type": "boolean"},
            "mode": {"enum": ["add", "cut"]},
            "spans": {"type": "array", "items": {"$ref": "#/$defs/span"}},
            "extra": {"anyOf": [{"type": "object"}, {"type": "null"}]},
        },
        "required": ["text"],
        "$defs": {"span": {"type": "object", "properties": {"at": {"type": "integer"}}}},
    },
)


def chat_tokenizer(template, special=SPECIAL):
    """Byte-level, with enough merges that text has several spellings."""
    backend = Backend(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=600, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator([THINKING_XML, json.dumps(EDIT.parameters), "hello world"], trainer)
    backend.add_special_tokens([AddedToken(text, normalized=False) for text in special])
    first = backend.token_to_id("<|endoftext|>")
    return Tokenizer(backend, byte_level=True, bos_id=first, eos_id=first, chat_template=template)


def xml_call(name, **arguments):
    values = {k: v if isinstance(v, str) else json.dumps(v) for k, v in arguments.items()}
    inner = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function={name}>\n{inner}</function>\n</tool_call>"


def _raw(value):
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def glm_call(name, arguments, spacing=""):
    tags = (
        f"<arg_key>{key}</arg_key>{spacing}<arg_value>{_raw(value)}</arg_value>"
        for key, value in arguments.items()
    )
    return spacing.join([f"<tool_call>{name}", *tags, "</tool_call>"])


def minimax_calls(*calls):
    lines = []
    for name, arguments in calls:
        tags = (f'<parameter name="{k}">{_raw(v)}</parameter>' for k, v in arguments.items())
        lines += [f'<invoke name="{name}">', *tags, "</invoke>"]
    return "\n".join(["<minimax:tool_call>", *lines, "</minimax:tool_call>"])


def collect(deltas):
    """(reasoning, text, calls). A finished call has parsed arguments, and a cut-off one text."""
    reasoning, text, calls = "", "", []
    for delta in deltas:
        match delta:
            case Reasoning():
                reasoning += delta.text
            case Text():
                text += delta.text
            case CallStart():
                calls.append((delta.name, ""))
            case Arguments():
                calls[-1] = calls[-1][0], calls[-1][1] + delta.text
            case CallEnd():
                calls[-1] = calls[-1][0], json.loads(calls[-1][1])
    return reasoning, text, calls


def allows(mask, token):
    return mask is None or bool(int(mask[token // 32]) >> token % 32 & 1)


def spell(tokenizer, text, constraint):
    """Yields tokens that write `text` and stop. Raises where the constraint allows no spelling."""
    stop = tokenizer.special.get("<|im_end|>", tokenizer.eos_id)
    waiting = [*tokenizer.encode(text, special=True), stop][::-1]
    while waiting:
        token = waiting.pop()
        mask = constraint.mask() if constraint else None
        if not allows(mask, token):
            rest = b"".join(map(tokenizer.token_bytes, [token, *waiting[:0:-1]]))
            spellings = {tokenizer.token_bytes(t): t for t in range(tokenizer.vocab_size)}
            fits = [s for s, t in spellings.items() if s and rest.startswith(s) and allows(mask, t)]
            if token == stop or not fits:
                raise ValueError(f"the constraint forbids {rest[:40]!r}")
            token = spellings[best := max(fits, key=len)]
            waiting = [stop, *tokenizer.encode(rest[len(best) :].decode(), special=True)[::-1]]
        if constraint:
            constraint.accept(token)
        yield token
