import anthropic
import pytest

from tests.support.chat import EDIT, READ, xml_call
from tests.support.serving import HELLO, anthropic_tool

TOOLS = [anthropic_tool(READ), anthropic_tool(EDIT), {"type": "web_search_20250305", "name": "web"}]
THINKING = {"type": "enabled", "budget_tokens": 1024}
either_way = pytest.mark.parametrize("streamed", [False, True])


def ask(server, streamed=False, **fields):
    fields = {"model": "any", "messages": HELLO, "max_tokens": 2000} | fields
    if not streamed:
        return server.anthropic.messages.create(**fields)
    with server.anthropic.messages.stream(**fields) as stream:
        return stream.get_final_message()


@either_way
def test_a_reply_is_given_and_comes_back_as_blocks(serve, streamed):
    calls = f"{xml_call('read', path='a')}\n{xml_call('read', path='b', line=7)}"
    server = serve(f"Plan.\n</think>\n\nReading.\n{calls}")
    first = ask(server, streamed, tools=TOOLS, thinking=THINKING)
    thought, text, one, two = first.content
    assert (thought.thinking, text.text, first.stop_reason) == ("Plan.", "Reading.", "tool_use")
    assert two.input == {"path": "b", "line": 7} and one.id != two.id

    results = [{"type": "tool_result", "tool_use_id": c.id, "content": "x"} for c in (one, two)]
    history = [*HELLO, {"role": "assistant", "content": first.content}]
    fields = {"messages": [*history, {"role": "user", "content": results}], "tools": TOOLS}
    usage = ask(server, streamed, **fields, thinking=THINKING).usage
    assert usage.cache_read_input_tokens == first.usage.input_tokens + first.usage.output_tokens - 1
    counted = server.anthropic.messages.count_tokens(model="any", **fields, thinking=THINKING)
    whole = len(server.engine.requests[1].prompt)
    assert usage.input_tokens + usage.cache_read_input_tokens == counted.input_tokens == whole


@either_way
def test_thinking_is_off_unless_asked_for(serve, streamed):
    message = ask(serve("Hi."), streamed)
    assert ([block.text for block in message.content], message.stop_reason) == (["Hi."], "end_turn")


@either_way
def test_a_limit_inside_a_call_is_reported_as_max_tokens(serve, streamed):
    server = serve(xml_call("read", path="long " * 99))
    assert ask(server, streamed, tools=TOOLS, max_tokens=60).stop_reason == "max_tokens"


def test_the_billing_line_and_the_form_of_content_change_no_token(serve):
    server = serve("Hi.")
    for suffix, late in (("a", "Note."), ("b", [{"type": "text", "text": "Note."}])):
        system = [
            {"type": "text", "text": t} for t in (f"x-anthropic-billing-header: {suffix}", "S")
        ]
        ask(server, system=system, messages=[*HELLO, {"role": "system", "content": late}])
    first, second = server.engine.requests
    assert first.prompt == second.prompt
    text = server.engine.prompt_text()
    assert text.startswith("<|im_start|>system\nS<") and text.index("Note.") > text.index("Hello.")


def test_the_reply_goes_on_from_a_last_assistant_message(serve):
    server = serve(" 4.")
    message = ask(server, messages=[*HELLO, {"role": "assistant", "content": "It is"}])
    assert server.engine.prompt_text().endswith("</think>\n\nIt is")
    assert message.content[0].text == " 4."


@pytest.mark.parametrize(
    "fields",
    [
        {"tool_choice": {"type": "any"}},
        {"tool_choice": {"type": "tool", "name": "read"}},
        {"thinking": {"type": "enabled", "budget_tokens": 2}},
        {"output_config": {"format": {"type": "json_schema", "schema": {"type": "object"}}}},
    ],
)
def test_choices_budgets_and_formats_reach_the_constraint(serve, fields):
    with pytest.raises(anthropic.InternalServerError, match="forbids"):
        ask(serve("Some words that go on and on."), tools=TOOLS, **fields)


def test_a_bad_field_is_named_in_this_apis_shape(serve):
    with pytest.raises(anthropic.BadRequestError) as caught:
        ask(serve(), tool_choice={"type": "often"})
    assert caught.value.body["error"]["type"] == "invalid_request_error"
    assert caught.value.body["error"]["message"].startswith("tool_choice.type:")
