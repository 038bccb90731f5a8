"""What a client was promised holds in every API, and stop strings end only the answer."""

import json

import pytest

from tests.support.chat import READ, THINKING_XML, xml_call
from tests.support.models import tiny_model
from tests.support.serving import HELLO, events, function, real_server

CHAT = "/v1/chat/completions"
NUMBERS = {"type": "array", "items": {"type": "integer"}, "uniqueItems": True}
SCHEMA = {"type": "object", "properties": {"ids": NUMBERS}, "required": ["ids"]}
FORMAT = {"type": "json_schema", "name": "ids", "schema": SCHEMA, "strict": True}
TOOL = {"name": "f", "parameters": SCHEMA, "strict": True}
ANSWERS = {
    CHAT: {"messages": HELLO, "response_format": {"type": "json_schema", "json_schema": FORMAT}},
    "/v1/responses": {"input": "Hello.", "text": {"format": FORMAT}},
    "/v1/messages": {
        "messages": HELLO,
        "max_tokens": 100,
        "thinking": {"type": "adaptive"},
        "output_config": {"format": {"type": "json_schema", "schema": SCHEMA}},
    },
}


@pytest.mark.parametrize("route", ANSWERS)
def test_an_answer_that_breaks_its_schema_ends_as_an_error(serve, route):
    server = serve('</think>{"ids": [1, 2]}')
    assert server.http.post(route, json=ANSWERS[route]).text.count("[1, 2]") == 1
    server.engine.script = '</think>{"ids": [1, 1]}'
    response = server.http.post(route, json=ANSWERS[route])
    assert response.status_code == 500 and "`uniqueItems`" in response.text
    streamed = server.http.post(route, json=ANSWERS[route] | {"stream": True})
    assert "`uniqueItems`" in json.dumps([*events(streamed.iter_lines())][-2:])


def test_json_that_a_stop_string_cut_is_not_reported_as_finished(serve):
    response = serve('</think>{"ids": [1, 2]}').http.post(CHAT, json=ANSWERS[CHAT] | {"stop": ","})
    assert response.status_code == 500 and "is not JSON" in response.text


@pytest.mark.parametrize("before", ["</think>", ""], ids=["answer", "thinking"])
def test_a_strict_call_that_breaks_its_schema_is_never_done(serve, before):
    server = serve(before + xml_call("f", ids=[1, 2]) + "\n" + xml_call("f", ids=[1, 1]))
    body = {"input": "Hello.", "tools": [{"type": "function", **TOOL}], "stream": True}
    sent = [*events(server.http.post("/v1/responses", json=body).iter_lines())]
    done = [e["arguments"] for e in sent if e["type"] == "response.function_call_arguments.done"]
    assert done == ['{"ids": [1, 2]}'] and "`uniqueItems`" in json.dumps(sent[-1])

    loose = {"type": "function", "function": TOOL | {"strict": False}}
    [choice] = server.http.post(CHAT, json={"messages": HELLO, "tools": [loose]}).json()["choices"]
    assert choice["finish_reason"] == "tool_calls" and len(choice["message"]["tool_calls"]) == 2


def test_a_stop_string_spares_reasoning_and_calls(serve):
    server = serve(f"It ends at END.\n</think>\n\n{xml_call('read', path='END')}\nOne END two")
    tools = [{"type": "function", "function": function(READ)}]
    body = {"messages": HELLO, "tools": tools, "stop": ["END"]}
    message = server.http.post(CHAT, json=body).json()["choices"][0]["message"]
    assert (message["reasoning_content"], message["content"]) == ("It ends at END.", "One ")
    assert json.loads(message["tool_calls"][0]["function"]["arguments"]) == {"path": "END"}
    finder = server.engine.requests[0].stop_finder
    assert [finder(text) for text in ("END", "</think>", "EN", "D")] == [None, None, None, "END"]


def test_the_engine_stops_at_the_answers_stop_string_and_no_sooner(tmp_path):
    body = {"messages": HELLO, "logit_bias": {ord("x"): 100}, "thinking_budget": 6}
    with real_server(tiny_model(tmp_path, "qwen35", template=THINKING_XML)) as server:
        stopped = server.http.post(CHAT, json=body | {"stop": "xxx", "max_tokens": 60}).json()
        [choice], limit = stopped["choices"], stopped["usage"]["completion_tokens"]
        assert choice["finish_reason"] == "stop" and not choice["message"]["content"]
        assert choice["message"]["reasoning_content"] == "x" * 6
        [free] = server.http.post(CHAT, json=body | {"max_tokens": limit}).json()["choices"]
        assert free["message"]["content"] == "xxx"


@pytest.mark.parametrize("thinking", ["Hmm.</think>", ""], ids=["chat", "raw"])
def test_a_grammar_governs_the_whole_answer(serve, thinking):
    server = serve(thinking + " yes")
    route, body = (CHAT, {"messages": HELLO}) if thinking else ("/v1/completions", {"prompt": "A"})
    [choice] = server.http.post(route, json=body | {"guided_regex": " (yes|no)"}).json()["choices"]
    assert (choice["message"]["content"] if thinking else choice["text"]) == " yes"
    assert "forbids" in server.http.post(route, json=body | {"guided_regex": "no"}).text
