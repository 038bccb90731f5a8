"""The templates that mag has for files without one. `chat` runs the general tests on them too."""

import itertools
import re
from dataclasses import replace

import numpy as np
import pytest

from mag.chat import ChatFormat, Conversation, Message, Tool
from mag.engine import InvalidRequestError
from mag.formats import open_checkpoint
from mag.formats.chat_templates import STYLES
from tests.chat.test_published import MESSAGES, ORDERS
from tests.support import ollama
from tests.support.chat import EDIT, READ
from tests.support.convert import write_gguf
from tests.support.models import PUBLISHED, byte_tokenizer

QWEN = ("<|im_start|>", "<|im_end|>", "<tool_call>", "<think>")
GEMMA = ("<|turn>", "<turn|>")
LLAMA = ("<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>")
MISTRAL = ("[INST]", "[SYSTEM_PROMPT]")
SEARCH = Tool(
    "search",
    "Find text.",
    {
        "type": "object",
        "properties": {
            "text": {"type": "string", "description": "What to find."},
            "mode": {"type": "string", "enum": ["fast", "whole"]},
            "within": {
                "type": "array",
                "description": "Places.",
                "items": {
                    "type": "object",
                    "properties": {"line": {"type": "integer"}},
                    "required": ["line"],
                },
            },
        },
        "required": ["text"],
    },
)


def text_of(chat, *messages, **options):
    return chat.tokenizer.decode(chat.prompt(Conversation(messages, **options)).tokens)


def in_any_words(text):
    """Without the prose around a list of tools, and after an effort."""
    text = re.sub(r"(?s)(?<=# Tools\n).*?(?=<tools>\n)", "", text)
    text = re.sub(r"(?s)(?<=\n</tools>).*?(?=(\n\nBe brief\.)?<\|im_end\|>)", "", text)
    return re.sub(r"(?<=system\n).*(set to \w+)[^\n<]*", r"\1", text)


@pytest.mark.parametrize("name", sorted(STYLES.keys() - {"mistral-without-calls", "llama3"}))
def test_a_conversation_is_laid_out_as_by_the_familys_template(chat_format, name):
    """With its tools where the published template is at hand. Else our likeness of it stands in."""
    likeness = {"qwen3-coder": "qwen3.5", "mistral": "devstral"}.get(name, name)
    published = (PUBLISHED / f"templates/{name}.jinja").exists()
    ours, theirs = chat_format(f"stand-in-{name}"), chat_format("published-" * published + likeness)
    assert ours.traits.syntax is theirs.traits.syntax
    if name in ("qwen3-coder", "mistral"):
        return
    assert ours.traits == replace(theirs.traits, image_roles=())  # mag writes images in itself
    header = r"^(\[gMASK\]<sop>|<\|start\|>system.*?(?=<\|start\|>user))"
    offered = [(), *[(SEARCH,)] * published]
    for order, thinking, tools in itertools.product(ORDERS, (None, True, False), offered):
        messages = map(MESSAGES.get, order)
        conversation = Conversation(tuple(messages), tools, thinking=thinking)
        first, second = (
            in_any_words(
                re.sub(
                    header, "", each.tokenizer.decode(each.prompt(conversation).tokens), flags=re.S
                )
            )
            for each in (ours, theirs)
        )
        assert first == second, (order, thinking, tools)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        (
            "qwen3-coder",
            "<|im_start|>system\nBe brief. <|im_end|>\n<|im_start|>user\n Go.\n<|im_end|>\n"
            "<|im_start|>assistant\n<tool_call>\n<function=read>\n</function>\n</tool_call>"
            "<|im_end|>\n<|im_start|>user\n<tool_response>\ntwo\n</tool_response><|im_end|>\n"
            "<|im_start|>assistant\n",
        ),
        (
            "mistral",
            "<|endoftext|>[SYSTEM_PROMPT]Be brief. [/SYSTEM_PROMPT][INST] Go.\n[/INST]"
            "[TOOL_CALLS]read[ARGS]{}<|endoftext|>[TOOL_RESULTS]two[/TOOL_RESULTS]",
        ),
    ],
)
def test_a_tool_loop_is_written_in_the_familys_markers(chat_format, name, expected):
    call = Message("assistant", calls=MESSAGES["p"].calls[1:])
    loop = MESSAGES["s"], MESSAGES["u"], call, MESSAGES["w"]
    assert text_of(chat_format(f"stand-in-{name}"), *loop) == expected


def test_harmony_declares_tools_as_typescript(chat_format):
    text = text_of(chat_format("stand-in-gpt-oss"), MESSAGES["u"], tools=(READ, SEARCH, EDIT))
    assert (
        "namespace functions {\n\n// Read a file.\ntype read = (_: {\npath: string,\n"
        "line?: number | null,\n}) => any;\n\n// Find text.\ntype search = (_: {\n"
        "// What to find.\n"
        'text: string,\nmode?: "fast" | "whole",\n// Places.\nwithin?: {\nline: number,\n}[],\n'
    ) in text


def file_with(path, architecture, special, **settings):
    tokens = [
        *sorted(byte_tokenizer().get_vocab(False), key=byte_tokenizer().token_to_id),
        *special,
    ]
    own = {"model": "gpt2", "pre": "gpt-2", "tokens": tokens, "merges": ["~ ~"]}
    own["token_type"] = [3 if token in special else 1 for token in tokens]
    metadata = {f"tokenizer.ggml.{key}": value for key, value in own.items()} | settings
    metadata["general.architecture"] = architecture
    return write_gguf(path, metadata, [("t", np.zeros(3, np.float32), "F32")])


@pytest.mark.parametrize(
    ("architecture", "special", "layers", "style"),
    [
        ("qwen3moe", QWEN, {}, "qwen3"),
        ("qwen3moe", QWEN, {"renderer": "qwen3-coder", "template": "{{ .Prompt }}"}, "qwen3-coder"),
        ("qwen35", QWEN, {"renderer": "qwen3.5"}, "qwen3.5"),
        ("qwen35", QWEN, {"renderer": "qwen3.8"}, "qwen3.8"),
        ("nemotron_h_moe", QWEN, {"renderer": "nemotron-3-nano"}, "nemotron3"),
        ("gemma4", GEMMA, {"renderer": "gemma4"}, "gemma4"),
        ("mistral3", (*MISTRAL, "[ARGS]"), {"template": "[INST]{{ .Prompt }}"}, "mistral"),
        ("llama", MISTRAL, {}, "mistral-without-calls"),
        ("llama", LLAMA, {"template": "{{ .Prompt }}"}, "llama3"),
        ("llama", LLAMA, {"template": "### Instruction: {{ .Prompt }}"}, None),
        ("gemma4", (), {}, None),
    ],
)
def test_the_file_and_its_manifest_tell_which_one(tmp_path, architecture, special, layers, style):
    weights = file_with(tmp_path / "m.gguf", architecture, special)
    tokenizer = open_checkpoint(ollama.keep(tmp_path, "m:1", weights, **layers)).tokenizer
    assert tokenizer.chat_template == (style and STYLES[style].source)
    if not style:
        with pytest.raises(InvalidRequestError, match="no chat template"):
            ChatFormat(tokenizer)


def test_a_files_own_template_comes_first_and_small_gemmas_have_theirs(tmp_path):
    small = {"gemma4.embedding_length_per_layer_input": 256}
    path = file_with(tmp_path / "a.gguf", "gemma4", GEMMA, **small)
    assert open_checkpoint(path).tokenizer.chat_template == STYLES["gemma4-edge"].source
    path = file_with(tmp_path / "b.gguf", "gemma4", GEMMA, **{"tokenizer.chat_template": "own"})
    assert open_checkpoint(path).tokenizer.chat_template == "own"
