"""In every API, the model is told what the client sent, or the client is told why not."""

import json

import pytest

from mag.chat.images.reader import ImageReader
from mag.engine import InvalidRequestError
from mag.server.api.chat_completions import ChatCompletions
from mag.server.api.messages import Messages
from mag.server.api.responses import Responses
from mag.server.errors import ApiError
from tests.support.chat import READ
from tests.support.serving import HELLO, anthropic_tool, function

URL = "data:image/png;base64,AAAA"
SOURCE = {"type": "base64", "media_type": "image/png", "data": "AAAA"}
SAID = {"role": "assistant", "content": "Hi."}
PORTS = {"a": "Dover", "b": "Hull"}


def conversation(dialect, history, **fields):
    return dialect({"input" if dialect is Responses else "messages": history} | fields).ask.source


def told(dialect, history):
    """To a model that reads only text."""
    try:
        read, _ = ImageReader().read(conversation(dialect, history))
    except InvalidRequestError as error:
        raise ApiError.of(error) from error
    return "\n".join(message.text for message in read.messages)


def calls(dialect):
    made = [(id, {"name": "tide", "arguments": json.dumps({"at": at})}) for id, at in PORTS.items()]
    if dialect is Responses:
        return [{"type": "function_call", "call_id": id, **call} for id, call in made]
    if dialect is ChatCompletions:
        return [{"role": "assistant", "tool_calls": [{"id": i, "function": c} for i, c in made]}]
    uses = [{"type": "tool_use", "id": i, "name": "tide", "input": {"at": PORTS[i]}} for i in PORTS]
    return [{"role": "assistant", "content": uses}]


def result(dialect, id, content):
    if dialect is Responses:
        return {"type": "function_call_output", "call_id": id, "output": content}
    if dialect is ChatCompletions:
        return {"role": "tool", "tool_call_id": id, "content": content}
    part = {"type": "tool_result", "tool_use_id": id, "content": content}
    return {"role": "user", "content": [part]}


@pytest.mark.parametrize(
    ("route", "dialect"),
    [("chat/completions", ChatCompletions), ("responses", Responses), ("messages", Messages)],
)
def test_results_are_paired_with_calls_by_id(serve, route, dialect):
    server = serve()
    history = [*HELLO, *calls(dialect), result(dialect, "b", "2 m"), result(dialect, "a", "1 m")]
    server.http.post(
        f"/v1/{route}", json={"input" if dialect is Responses else "messages": history}
    )
    places = list(map(server.engine.prompt_text().index, ("Dover", "Hull", "1 m", "2 m")))
    assert places == sorted(places)


@pytest.mark.parametrize(
    ("dialect", "part", "medium"),
    [
        (ChatCompletions, {"type": "image_url", "image_url": {"url": URL}}, "image"),
        (ChatCompletions, {"type": "image_url", "text": None, "image_url": {"url": URL}}, "image"),
        (ChatCompletions, {"image_url": URL}, "image"),
        (ChatCompletions, {"type": "input_audio", "input_audio": {"data": "AAAA"}}, "audio"),
        (ChatCompletions, {"type": "file", "file": {"file_data": URL}}, "file"),
        (Responses, {"type": "input_image", "image_url": URL}, "image"),
        (Responses, {"type": "input_file", "file_id": "file-1"}, "file"),
        (Messages, {"type": "image", "source": SOURCE}, "image"),
        (Messages, {"type": "document", "source": SOURCE}, "file"),
    ],
)
def test_only_media_that_the_user_has_just_sent_are_refused(dialect, part, medium):
    shown = {"role": "user", "content": [part, {"type": "text", "text": "What is this?"}]}
    for history in ([shown], [*HELLO, SAID, shown, {"role": "system", "content": "A note."}]):
        with pytest.raises(ApiError, match=f"cannot read the {medium}") as caught:
            told(dialect, history)
        assert caught.value.status == 400
    loop = [*calls(dialect), result(dialect, "a", "x")]
    for history in (
        [shown, SAID, *HELLO],
        [shown, *HELLO],
        [shown, *loop],
        [*HELLO, *loop, result(dialect, "b", [part])],
        [*HELLO, *loop, shown],  # as agents pass on a tool's image
    ):
        text = told(dialect, history)
        assert f"[{medium} omitted" in text and "AAAA" not in text


def test_a_document_of_text_is_read_with_its_title():
    source = {"type": "text", "media_type": "text/plain", "data": "High at six."}
    document = {"type": "document", "source": source, "title": "Tides", "context": "From 2020"}
    found = {"type": "search_result", "source": "Almanac", "title": "Hull", "content": ["Low."]}
    text = told(Messages, [{"role": "user", "content": [document, found]}])
    assert text.split("\n")[1:] == ["Tides", "From 2020", "High at six.", "Hull", "Almanac", "Low."]


def test_a_failed_result_says_so_whatever_its_words():
    failed = result(Messages, "a", "mirror.py: 0 errors")
    failed["content"][0]["is_error"] = True
    assert told(Messages, [*HELLO, *calls(Messages), failed]).endswith("Error: mirror.py: 0 errors")


@pytest.mark.parametrize("item", [{"type": "item_reference", "id": "msg_1"}, {"id": "msg_1"}])
def test_a_reference_that_was_not_resolved_is_refused(item):
    with pytest.raises(ApiError, match=r"item_reference: .* store: false"):
        told(Responses, [*HELLO, item, *HELLO])


def test_responses_items_change_tools_and_settings():
    def offered(*items):
        tools = conversation(Responses, [*HELLO, *items], tools=[function(READ)]).tools
        return [tool.name for tool in tools]

    def update(**fields):
        return {"type": "configuration_update", **fields}

    one, read = ({"type": "function", "name": name} for name in ("one", "read"))
    assert offered({"type": "additional_tools", "tools": [one]}) == ["read", "one"]
    assert offered({"type": "tool_search_output", "tools": [one]}) == ["read", "one"]
    assert offered(update(tools={"add": [one], "remove": [read]})) == ["one"]
    back = update(tools={"add": [{"reference": read}]})
    assert offered(update(tools={"replace": []}), back) == ["read"]
    form = {"format": {"type": "json_schema", "schema": {"type": "array"}}}
    changed = update(reasoning={"effort": "none"}, text=form)
    asked = conversation(Responses, [*HELLO, changed], reasoning={"effort": "high"})
    assert (asked.thinking, asked.schema) == (False, {"type": "array"})


def test_what_a_hosted_tool_found_elsewhere_stays_in_the_history():
    record = {"type": "mcp_call", "id": "m", "name": "tide", "arguments": "{}", "output": "2 m"}
    time = {"type": "current_time_reminder", "current_time": "06:00"}
    call, found, now = conversation(Responses, [*HELLO, record, time]).messages[2:]
    assert (call.calls[0].name, found.text, found.call_id) == ("tide", "2 m", "m")
    assert "06:00" in now.text


def test_system_messages_change_tools_and_effort_and_may_expire():
    added = {"type": "tool_definition", "definition": {"name": "one", "input_schema": {}}}
    changes = [
        {"type": "tool_addition", "tool": added},
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "read"}},
    ]
    system = {"role": "system", "content": changes, "output_config": {"effort": "low"}}
    asked = conversation(Messages, [*HELLO, system], tools=[anthropic_tool(READ)])
    assert ([tool.name for tool in asked.tools], asked.effort) == (["one"], "low")
    note = {"role": "system", "content": "For now.", "clear_at": "next_user_message"}
    assert "For now." in told(Messages, [*HELLO, note])
    assert "For now." not in told(Messages, [*HELLO, note, SAID, *HELLO])
