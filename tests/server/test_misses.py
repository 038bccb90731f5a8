"""A cache miss names the part of the conversation that changed."""

import itertools
import re

import pytest

from tests.support.chat import THINKING_XML
from tests.support.models import tiny_model
from tests.support.serving import real_server

RULES = "Keep changes small, and run the tests. " * 4
# Like Gemma 3's, which has no turn for the system's text.
MERGING = """{% for m in messages if m.role != 'system' %}<|im_start|>{{ m.role }}
{{ messages[0].content if loop.first and messages[0].role == 'system' }}{{ m.content }}<|im_end|>
{% endfor %}{{ '<|im_start|>assistant\n' if add_generation_prompt }}"""

agents = (f"agent-{number}" for number in itertools.count())


def talk(*texts, system=RULES):
    turns = zip(itertools.cycle(("user", "assistant")), texts)
    return [{"role": role, "content": text} for role, text in [("system", system), *turns]]


def tools(*names):
    return [{"type": "function", "function": {"name": name}} for name in names]


def misses(server, *bodies):
    """Of requests that a new agent sends in turn, with no position."""
    agent, found = next(agents), []
    for body in bodies:
        body = {"max_tokens": 1} | (body if isinstance(body, dict) else {"messages": body})
        server.http.post(
            "/v1/chat/completions", json=body, headers={"x-mag-agent": agent}
        ).raise_for_status()
        session = max(server.engine.snapshot.sessions, key=lambda session: session.since)
        if session.diverged_token is not None:
            assert f"token {session.cached_tokens:,}" in session.cache_miss
        found.append(re.sub(r"token [\d,]*\d", "token N", session.cache_miss))
    return found


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    path = tiny_model(tmp_path_factory.mktemp("model"), "llama", template=THINKING_XML)
    with real_server(path) as server:
        yield server


def test_a_timestamp_in_the_system_message_is_named_at_each_turn(server):
    turns = [["Hi."], ["Hi.", "Hello.", "Go on."], ["Hi.", "Hello.", "Go on.", "Yes.", "More."]]
    bodies = (talk(*texts, system=f"At 10:0{n}. {RULES}") for n, texts in enumerate(turns))
    assert misses(server, *bodies) == [
        "first turn",
        *["differs at token N, in the system message"] * 2,
    ]


def test_the_system_message_is_named_where_the_template_puts_it_in_the_user_s_turn(tmp_path):
    with real_server(tiny_model(tmp_path, "llama", template=MERGING)) as server:
        _, system, user = misses(
            server,
            talk("Hi.", system="At 1."),
            talk("Hi.", system="At 2."),
            talk("Ho.", system="At 2."),
        )
    assert system == "differs at token N, in the system message"
    assert user == "first turn; differs at token N, in user message 1"


def test_changed_tools_are_named(server):
    bodies = ({"messages": talk("Hi."), "tools": tools("read", name)} for name in ("ls", "grep"))
    assert misses(server, *bodies)[1] == "differs at token N, in the tools"


def test_an_edited_message_is_named_by_its_role_and_number(server):
    def history(question="Why?", answer="So.", result="ok"):
        call = {"id": "1", "type": "function", "function": {"name": "ls", "arguments": "{}"}}
        return [
            *talk("Edit me.", answer, question),
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "1", "content": result},
        ]

    edits = history(), history(result="cut"), history("How?"), history(answer="No.")
    assert [words.partition(", ")[2] for words in misses(server, *edits)[1:]] == [
        "in tool result 1",
        "in user message 2",
        "in an earlier reply",
    ]


def test_a_reply_that_the_template_rewrites_is_not_blamed_on_the_new_message(server):
    call = {"id": "1", "type": "function", "function": {"name": "ls", "arguments": "{}"}}
    loop = [
        *talk("Rewrite me."),
        {"role": "assistant", "reasoning_content": "Hm.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "ok"},
    ]
    later = [*loop, {"role": "user", "content": "Stop."}]
    assert misses(server, loop, later)[1] == "differs at token N, in an earlier reply"


def test_a_note_that_an_agent_moves_to_the_end_is_not_blamed_on_the_reply(server):
    note = {"role": "user", "content": "The branch is main."}
    turns = [*talk("Move it."), note], [*talk("Move it.", "Yes.", "More."), note]
    assert misses(server, *turns)[1] == "differs at token N, where a message was taken out"


def test_an_ordinary_next_turn_has_no_miss(server):
    assert misses(server, talk("Next."), talk("Next.", "Yes.", "And then?"))[1] == ""


def test_a_conversation_that_began_elsewhere_is_not_said_to_have_changed(server):
    other = talk("Long ago.", "Yes.", "And now?", system="Be brief. " * 20)
    assert misses(server, talk("Here."), other)[1] == "no earlier turn of it is known"
