import json

import openai
import pydantic
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState

from tests.support.chat import EDIT, READ, xml_call
from tests.support.serving import HELLO, function

TOOLS = [{"type": "function", "function": function(tool)} for tool in (READ, EDIT)]
CALLS = "Plan.\n</think>\n\nReading é🙂.\n" + "\n".join(
    [xml_call("read", path="a"), xml_call("read", path="b", line=7)]
)


def complete(server, streamed, **fields):
    fields = {"model": "any", "messages": HELLO} | fields
    if not streamed:
        return server.openai.chat.completions.create(**fields)
    state = ChatCompletionStreamState()
    usage = {"include_usage": True}
    for chunk in server.openai.chat.completions.create(**fields, stream=True, stream_options=usage):
        state.handle_chunk(chunk)
    return state.current_completion_snapshot


either_way = pytest.mark.parametrize("streamed", [False, True])


@either_way
def test_reasoning_text_and_parallel_calls(serve, streamed):
    server = serve(CALLS)
    result = complete(server, streamed, tools=TOOLS)
    choice, usage = result.choices[0], result.usage
    assert (choice.message.reasoning_content, choice.message.content) == ("Plan.", "Reading é🙂.")
    first, second = choice.message.tool_calls
    assert first.id != second.id and first.function.name == "read"
    assert json.loads(second.function.arguments) == {"path": "b", "line": 7}
    assert (choice.finish_reason, result.model) == ("tool_calls", "mag-model")
    assert usage.prompt_tokens == len(server.engine.requests[0].prompt)
    thought = server.engine.served.tokenizer.encode("Plan.\n</think>", special=True)
    assert usage.completion_tokens_details.reasoning_tokens == len(thought)


@either_way
def test_a_limit_inside_a_call_is_reported_as_length(serve, streamed):
    server = serve("</think>" + xml_call("edit", text="long " * 99))
    choice = complete(server, streamed, tools=TOOLS, max_completion_tokens=60).choices[0]
    assert choice.finish_reason == "length" and not choice.message.content


def test_the_streaming_helper_parses_structured_output(serve):
    class Answer(pydantic.BaseModel):
        ok: bool

    client = serve('Hmm.</think>\n\n{"ok": true}').openai
    with client.chat.completions.stream(
        model="m", messages=HELLO, response_format=Answer
    ) as stream:
        assert stream.get_final_completion().choices[0].message.parsed == Answer(ok=True)


@pytest.mark.parametrize(
    "fields",
    [
        {"tool_choice": "none"},
        {"tool_choice": {"type": "function", "function": {"name": "edit"}}},
        {
            "tool_choice": {
                "type": "allowed_tools",
                "allowed_tools": {"mode": "auto", "tools": TOOLS[1:]},
            }
        },
        {"parallel_tool_calls": False},
    ],
)
def test_a_tool_choice_reaches_the_constraint(serve, fields):
    server = serve(CALLS.replace("Reading é🙂.\n", ""))
    try:
        calls = complete(server, False, tools=TOOLS, **fields).choices[0].message.tool_calls
    except openai.InternalServerError as error:
        assert "the constraint forbids" in error.message
    else:
        assert fields == {"tool_choice": "none"} and calls is None


def test_sampling_fields_reach_the_engine(serve):
    server = serve()
    fields = {"temperature": 0.5, "seed": 3, "logit_bias": {"7": -100}, "stop": "x", "top_p": None}
    complete(server, False, **fields, max_tokens=65536, extra_body={"top_k": 4, "unknown": [1]})
    request = server.engine.requests[0]
    sampling = request.sampling
    assert (sampling.temperature, sampling.seed, sampling.top_k, sampling.top_p) == (
        0.5,
        3,
        4,
        None,
    )
    assert (sampling.logit_bias, request.stop_strings) == ({7: -100}, ("x",))


@pytest.mark.parametrize(
    "fields",
    [
        {"reasoning_effort": "none"},
        {"extra_body": {"chat_template_kwargs": {"enable_thinking": False}}},
    ],
)
def test_thinking_can_be_switched_off(serve, fields):
    server = serve("Hi.")
    assert complete(server, False, **fields).choices[0].message.content == "Hi."
    assert server.engine.prompt_text().endswith("</think>\n\n")


def test_an_odd_history_renders(serve):
    server = serve()
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    cut = {"id": None, "function": {"name": "read", "arguments": '{"path": "sr'}}
    messages = [
        {"role": "narrator", "content": [None, image, {"type": "text"}, "bare", {"text": 5}]},
        *({"role": "assistant", "content": None, "tool_calls": [cut, None, {}]}, None),
        *({"role": "tool"}, {"content": "half \ud83d"}, {"role": "developer", "content": {"a": 1}}),
    ]
    content = (
        json.dumps({"messages": messages, "tools": None}).encode().replace(b"bare", b"b\xffre")
    )
    assert server.http.post("/v1/chat/completions", content=content).status_code == 200
    text = server.engine.prompt_text()
    for part in ("[image omitted", "b\ufffdre", "\nsr\n", "half \ufffd", '{"a": 1}'):
        assert part in text
    assert "AAAA" not in text


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"messages": []}, "messages"),
        ({"temperature": -1}, "temperature"),
        ({"n": 129}, "n"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"tool_choice": "often"}, "tool_choice"),
        ({"response_format": {"type": "yaml"}}, "response_format"),
        ({"tools": [{"type": "function", "function": {}}]}, "tools"),
    ],
)
def test_a_bad_field_is_named(serve, fields, param):
    with pytest.raises(openai.BadRequestError) as caught:
        complete(serve(), True, **fields)
    assert caught.value.param == param and param in caught.value.message


@pytest.mark.filterwarnings("ignore:deprecated")
def test_a_raw_prompt_is_text_or_token_ids(serve):
    server = serve("<think>raw")
    create = server.openai.completions.create
    assert create(model="m", prompt=[5, 6]).choices[0].text == "<think>raw"
    chunks = list(create(model="m", prompt="<|im_start|>", stream=True))
    assert "".join(chunk.choices[0].text for chunk in chunks) == "<think>raw"
    assert chunks[-1].choices[0].finish_reason == "stop"
    start = server.engine.served.tokenizer.special["<|im_start|>"]
    assert [request.prompt for request in server.engine.requests] == [[5, 6], [start]]
    for prompt in ([1 << 20], [-1], ["a", 1], [], ""):
        with pytest.raises(openai.BadRequestError, match="prompt"):
            create(model="m", prompt=prompt)
