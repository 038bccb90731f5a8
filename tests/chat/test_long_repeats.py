"""No count in a schema or a grammar decides how much memory compiling it takes."""

import subprocess
import sys
from pathlib import Path

import pytest

from mag.chat import Conversation, Message, Tool
from mag.chat.conversation import TextGrammar
from mag.chat.grammar import probes, text_grammars
from mag.engine import InvalidRequestError
from tests.chat.conftest import OWN, _format

HUGE = 10**9
LIMITS = [{"minLength": HUGE}, {"maxLength": HUGE}, {"pattern": f"^.{{0,{HUGE}}}$"}]
SCHEMAS = [
    *LIMITS,
    *({"propertyNames": one, "patternProperties": {"^x": {"type": "null"}}} for one in LIMITS[1:]),
    {"type": "object", "patternProperties": {LIMITS[2]["pattern"]: {}, "^x": {"type": "null"}}},
]


def compile_each():
    import resource

    formats = {type(chat.traits.syntax): chat for chat in map(_format, OWN)}
    resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30))
    for chat in formats.values():
        for schema in SCHEMAS:
            tool = Tool("f", "", {"properties": {"a": schema}, "required": ["a"]})
            asked = Conversation((Message("user", "a"),), (tool,), "required", thinking=False)
            assert chat.constraint(asked, chat.prompt(asked)).mask().any()


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere the cap may not hold")
def test_a_tool_with_a_huge_length_compiles_under_a_cap_on_memory():
    code = "from tests.chat.test_long_repeats import compile_each; compile_each()"
    root = Path(__file__).parents[2]
    done = subprocess.run([sys.executable, "-c", code], cwd=root, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]


def negating(repeat):
    return TextGrammar(syntax="lark", definition=f"start: T\nT: {repeat} & ~(/b.*/)\nA: /./")


@pytest.mark.parametrize(
    "repeat", ["/.{0,10001}/", "/.{10001,}/", "/(.{0,200}){200}/", "A{1, 10001}", "A~1..10001"]
)
def test_a_grammar_that_negates_is_refused_with_long_repeats(repeat):
    with pytest.raises(InvalidRequestError, match="multiply to over 10,000"):
        text_grammars.source(negating(repeat))


@pytest.mark.parametrize(("start", "piece"), [("~a{", "  "), ("", '"\\'), ("", "/\\")])
def test_a_malformed_grammar_of_the_greatest_length_is_refused(start, piece):
    text = start + piece * (text_grammars.MAX_LENGTH // 2 - 2)
    with pytest.raises(InvalidRequestError, match="cannot be enforced"):
        text_grammars.source(TextGrammar(syntax="lark", definition=text))


def test_short_repeats_may_be_negated_and_long_ones_stand_alone():
    source = text_grammars.source(negating(r"/[\x{10000}a-z]{2,300}/"))
    assert probes.matches(source, "abc") and not probes.matches(source, "bc")
    alone = TextGrammar(syntax="lark", definition=f'start: "~" /a{{0,{HUGE}}}/')
    assert probes.matches(text_grammars.source(alone), "~aa")
