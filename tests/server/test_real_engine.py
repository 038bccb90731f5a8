"""The official clients, and the agents' own requests, against the real engine."""

import json
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from mag.engine import Engine, EngineOptions
from mag.engine.commands import Unload
from mag.library import LocalModel
from tests.support.chat import THINKING_XML
from tests.support.engines import until
from tests.support.models import GRANITE, real_model, tiny_model
from tests.support.serving import HELLO, Served, events

AGENTS = sorted(path.stem for path in (Path(__file__).parent / "requests").glob("*.json"))
SWITCH = {"type": "object", "properties": {"on": {"type": "boolean"}}, "required": ["on"]}


@contextmanager
def serving(path, **options):
    with ExitStack() as stack:
        engine = stack.enter_context(Engine(EngineOptions(**{"tune": False, "disk": 0} | options)))
        engine.add_model(LocalModel("mag-model", path))
        yield Served.start(engine, stack)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    with serving(tiny_model(folder, "qwen35", context=16384, template=THINKING_XML)) as server:
        yield server


@pytest.mark.parametrize("agent", AGENTS)
def test_an_agents_second_turn_finds_its_first_in_the_cache(server, agent):
    shape = json.loads((Path(__file__).parent / "requests" / f"{agent}.json").read_text())
    limit = {"max_tokens": 4, "max_completion_tokens": 4, "max_output_tokens": 4}
    counts = []
    for turn in shape["turns"]:
        body = turn | {"tools": shape["tools"]} | limit
        response = server.http.post(shape["path"], json=body, headers=shape["headers"])
        *_, before, last = events(response.iter_lines())
        if last == "[DONE]":
            usage = before["usage"]
            counts.append((usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"]))
        elif last["type"] == "message_stop":
            cached = before["usage"]["cache_read_input_tokens"]
            counts.append((before["usage"]["input_tokens"] + cached, cached))
        else:
            usage = last["response"]["usage"]
            counts.append((usage["input_tokens"], usage["input_tokens_details"]["cached_tokens"]))
    (first, _), (_, cached) = counts
    assert cached > first - 100  # OpenClaw moves a last message of some 80 tokens

    session = server.http.get("/mag/status").json()["sessions"][-1]
    assert session["turn"] == 2
    if agent in ("claude-code", "codex", "opencode", "oh-my-pi"):  # `mag connect` labels the others
        assert session["agent"] == agent


def test_a_stream_equals_the_whole_reply_with_its_logprobs(server):
    fields = {"model": "m", "messages": HELLO, "max_tokens": 12, "temperature": 0}
    fields |= {"reasoning_effort": "none", "logprobs": True, "top_logprobs": 2}
    whole = server.openai.chat.completions.create(**fields).choices[0]
    chunks = [c.choices[0] for c in server.openai.chat.completions.create(**fields, stream=True)]
    assert "".join(chunk.delta.content or "" for chunk in chunks) == whole.message.content
    assert whole.finish_reason == chunks[-1].finish_reason == "length"
    scored = [entry for chunk in chunks if chunk.logprobs for entry in chunk.logprobs.content]
    assert [e.bytes for e in scored] == [e.bytes for e in whole.logprobs.content]
    assert len(scored) == 12 and all(e.top_logprobs[0].bytes == e.bytes for e in scored)


def test_a_stop_sequence_is_reported(server):
    bias = {"logit_bias": {str(ord("x")): 100}}
    message = server.anthropic.messages.create(
        model="m", messages=HELLO, max_tokens=9, stop_sequences=["xx"], extra_body=bias
    )
    assert (message.stop_reason, message.stop_sequence) == ("stop_sequence", "xx")


def test_a_random_model_thinks_within_its_budget_and_makes_the_call(server):
    with server.anthropic.messages.stream(
        model="m",
        messages=HELLO,
        max_tokens=400,
        thinking={"type": "enabled", "budget_tokens": 8},
        tools=[{"name": "switch", "input_schema": SWITCH}],
        tool_choice={"type": "tool", "name": "switch"},
    ) as stream:
        message = stream.get_final_message()
    thought, call = message.content
    assert 0 < len(thought.thinking) <= 16 and message.stop_reason == "tool_use"
    assert call.input in ({"on": True}, {"on": False})


def test_a_random_model_answers_in_the_schema(server):
    form = {"type": "json_schema", "name": "n", "schema": SWITCH | {"additionalProperties": False}}
    fields = {"input": "Hi.", "text": {"format": form}, "reasoning": {"effort": "none"}}
    with server.openai.responses.stream(model="m", **fields) as stream:
        assert json.loads(stream.get_final_response().output_text)["on"] in (True, False)


def test_a_reply_split_unlike_its_text_is_found_even_after_an_unload_or_a_restart(
    tmp_path, own_home
):
    path, messages, total = tiny_model(tmp_path, "qwen35", seed=11), list(HELLO), 0
    fields = {"model": "m", "max_tokens": 300, "logit_bias": {str(ord("~")): 100}}
    for run in range(2):
        with serving(path, disk=1 << 30) as server:
            for turn in range(3):
                if (run, turn) == (0, 2):
                    server.engine.command(Unload())
                    until(lambda: list(own_home.glob("cache/replies/*.npz")))
                result = server.openai.chat.completions.create(messages=messages, **fields)
                assert result.usage.prompt_tokens_details.cached_tokens >= total - 1
                total, text = result.usage.total_tokens, result.choices[0].message.content
                assert len(server.engine.model().tokenizer.encode(text, special=False)) == 150
                messages += [{"role": "assistant", "content": text}, *HELLO]


@pytest.mark.weights
class TestGranite:
    QUESTION = ({"role": "user", "content": "What is the weather in Boston right now?"},)
    RESULT = '{"temperature": "17 degrees Celsius", "sky": "cloudy"}'

    @pytest.fixture(scope="class")
    @staticmethod
    def granite():
        with serving(real_model(GRANITE), context=2048) as server:
            yield server

    @pytest.fixture
    def tool(self):
        city = {"type": "string", "description": "The name of the city"}
        schema = {"type": "object", "properties": {"city": city}, "required": ["city"]}
        return {"name": "get_weather", "description": "Get a city's weather", "parameters": schema}

    def test_chat(self, granite, tool):
        def ask(*more):
            return (
                granite.openai.chat.completions.create(
                    model="m",
                    messages=[*self.QUESTION, *more],
                    tools=[{"type": "function", "function": tool}],
                    temperature=0,
                    max_tokens=60,
                )
                .choices[0]
                .message
            )

        reply = ask()
        [call] = reply.tool_calls
        assert json.loads(call.function.arguments) == {"city": "Boston"}
        assert (
            "17"
            in ask(reply, {"role": "tool", "tool_call_id": call.id, "content": self.RESULT}).content
        )

    def test_responses(self, granite, tool):
        def ask(*more):
            return granite.openai.responses.create(
                model="m",
                input=[*self.QUESTION, *more],
                tools=[{"type": "function", **tool}],
                temperature=0,
                max_output_tokens=60,
            )

        [call] = ask().output
        assert json.loads(call.arguments) == {"city": "Boston"}
        result = {"type": "function_call_output", "call_id": call.call_id, "output": self.RESULT}
        assert "17" in ask(call, result).output_text

    def test_messages(self, granite, tool):
        tool["input_schema"] = tool.pop("parameters")

        def ask(*more):
            return granite.anthropic.messages.create(
                model="m",
                messages=[*self.QUESTION, *more],
                tools=[tool],
                max_tokens=60,
                extra_body={"temperature": 0},
            ).content

        [call] = ask()
        assert call.input == {"city": "Boston"}
        result = {"type": "tool_result", "tool_use_id": call.id, "content": self.RESULT}
        [answer] = ask(
            {"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}
        )
        assert "17" in answer.text
