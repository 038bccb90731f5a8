"""No message shows a Python repr or a validator's own text."""

import ast
import json
import re
from pathlib import Path

import pytest

import mag
from mag import settings
from mag.chat.structured_output.validation import require_checkable
from mag.engine.commands import command_from_json
from mag.engine.governor import limits
from mag.errors import MagError, cause_of, quoted
from mag.server.api.chat_completions import ChatCompletions
from mag.server.api.completions import Completions
from mag.server.api.embeddings import EmbeddingRequest
from mag.server.api.fields import FIELDS
from mag.server.api.infill import Infill
from mag.server.api.messages import Messages
from mag.server.api.ollama import OllamaChat, OllamaGenerate
from mag.server.api.rerank import RerankRequest
from mag.server.api.responses import Responses
from mag.server.body import parse_object, validate
from tests.support.processes import mag as command

PYTHON = re.compile(
    r"""\b(None|True|False|NoneType|dict|int|str|bool|Path)\b|\w(Error|Exception)\b|Errno
    |[\[{(]'|,\)|\bb'|<\w+\ |_Fields|<=x|\(char\ \d
    |Input\ |should\ (be|have)|Field\ required|Value\ error|validation|constrained-|function-""",
    re.VERBOSE,
)
WRONG = ("text", -7, 1.5, 1e30, True, [], ["a", None], [["a"], {"b": True}], {"a": None}, {"": []})
HELLO = [{"role": "user", "content": "Hello."}]
READERS = {
    "chat": (ChatCompletions, {"messages": HELLO}),
    "completions": (Completions, {"prompt": "Hello."}),
    "responses": (Responses, {"input": "Hello."}),
    "messages": (Messages, {"messages": HELLO}),
    "infill": (Infill, {"input_prefix": "a", "input_suffix": "b"}),
    "ollama chat": (OllamaChat, {"messages": HELLO}),
    "ollama generate": (OllamaGenerate, {"prompt": "Hello."}),
    "embeddings": (lambda body: validate(EmbeddingRequest, body), {"input": "a"}),
    "rerank": (lambda body: validate(RerankRequest, body), {"query": "a", "documents": ["b"]}),
}


def refusal(read, given):
    try:
        read(given)
    except MagError as error:
        return str(error)
    return None


def assert_plain(messages):
    said = set(messages) - {None}
    assert said and not sorted(message for message in said if PYTHON.search(message))


@pytest.mark.parametrize("api", READERS)
def test_every_field_of_every_request_is_refused_in_plain_words(api):
    read, good = READERS[api]

    def body(name, value):
        outer, _, inner = name.partition(".")
        return good | {outer: {inner: value} if inner else value}

    names = {*FIELDS, *good, *EmbeddingRequest.model_fields, *RerankRequest.model_fields}
    bodies = [body(name, value) for name in names for value in WRONG]
    assert_plain(refusal(read, each) for each in [{}, *bodies])


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"temperature": "hot"}, "temperature: must be a number, not 'hot'"),
        ({"temperature": -1}, "temperature: must be at least 0, not -1"),
        ({"stop": 5}, "stop: must be a string or a list, not 5"),
        ({"stop": ["a", None]}, "stop.1: must be a string, not null"),
        ({"logit_bias": {"x": 1}}, "logit_bias.x: its key must be a whole number, not 'x'"),
        ({"reasoning": {"enabled": []}}, "reasoning.enabled: must be true or false, not a list"),
        ({"messages": None}, "messages: is required"),
    ],
)
def test_a_refusal_names_the_field_what_it_wants_and_what_it_got(fields, message):
    assert refusal(ChatCompletions, {"messages": HELLO} | fields) == message


def test_commands_limits_and_json_are_refused_in_plain_words():
    fields = ("kind", "model", "session", "default", "action", "seconds", "memory")
    kinds = ("load", "pause", "tune", "limit")
    commands = [{"kind": k, name: value} for k in kinds for name in fields for value in WRONG]
    assert_plain(refusal(command_from_json, each) for each in [{}, *WRONG, *commands])
    assert_plain(refusal(limits.parse, {n: value}) for n in limits.RANGES for value in WRONG)
    assert_plain(refusal(parse_object, text) for text in (b"{", b'{"a": "', b"[1,]", b"NaN"))
    assert refusal(command_from_json, {"kind": "pause"}) == "bad command: session: is required"


def test_schemas_and_their_misfits_are_named_in_plain_words():
    keywords = ("type", "enum", "required", "properties", "items", "minimum", "anyOf", "$ref")
    schemas = [{keyword: value} for keyword in keywords for value in WRONG]
    assert_plain(refusal(require_checkable, schema) for schema in schemas)
    strict = ({"type": "null"}, {"enum": [None, "b"]}, {"required": ["z"]}, {"not": {}})
    assert_plain(require_checkable(s)(json.dumps(value)) for s in strict for value in WRONG)


def test_a_wrong_config_is_refused_in_plain_words(own_home):
    def load(line):
        settings.config_file().parent.mkdir(exist_ok=True)
        settings.config_file().write_text(line)
        return (refusal(settings.load, None) or "").replace(str(own_home), "") or None

    values = ("true", '["a"]', "{a = true}", "1979-05-27", "07:32:00", "-1")
    assert_plain(load(f"{key} = {v}") for key in (*settings.SPECS, "version") for v in values)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["models", "--agents", "0"], "--agents must be at least 1, not '0'"),
        (["chat", "--temperature", "hot"], "--temperature must be a number, not 'hot'"),
    ],
)
def test_a_number_out_of_range_is_refused_in_words(arguments, message):
    result = command(*arguments)
    assert (result.returncode, result.stderr) == (2, f"mag: {message}\n")


def test_values_and_failures_are_not_spelt_as_python_does():
    assert quoted({"a": [None, True, ("b\x1b",)]}) == '{"a": [null, true, ["b\\u001b"]]}'
    assert quoted(Path("/a")) == quoted(b"/a") == "'/a'"
    assert quoted(list(range(10**5))) == "[0, 1, 2, 3, 4, 5, ...]"
    assert len(quoted("x" * 10**6)) < 130 and len(quoted(10**5000)) < 130
    assert cause_of(FileNotFoundError(2, "No such file", "/a")) == "/a: No such file"
    assert cause_of(KeyError("b")) == "'b' is missing"
    assert cause_of(TimeoutError()) == "timeout error"


def leaks(tree):
    """The idioms by which reprs and pydantic's words get into messages."""
    for node in ast.walk(tree):
        code = ast.unparse(node) if isinstance(node, ast.Attribute | ast.Subscript) else ""
        if re.fullmatch(r"type\((error|fault|problem|exception)\).__name__|.*\['msg'\]", code):
            yield code
        if isinstance(node, ast.Call) and re.search(
            r"(Mag|Api|Request|Setting|\.e)E?rror$|^(note|damaged)$", ast.unparse(node.func)
        ):
            for part in ast.walk(node):
                code = ast.unparse(part.value) if isinstance(part, ast.FormattedValue) else ""
                if re.fullmatch(r"(list|tuple|set|sorted|dict|repr)\([^()]*\)|\[.*\]", code):
                    yield code


def test_no_source_puts_a_class_name_a_container_or_pydantics_words_in_a_message():
    root = Path(mag.__file__).parent
    found = {
        (str(path.relative_to(root)), code)
        for path in root.rglob("*.py")
        for code in leaks(ast.parse(path.read_bytes()))
    }
    assert found == {("errors.py", "type(error).__name__")}  # which turns it into words
