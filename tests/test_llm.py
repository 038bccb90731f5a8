"""The Python API, on the real engine."""

import json
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from mag import LLM, MagError, paths
from mag.kernels.runtime.executor import Executor
from mag.llm import Arguments, CallEnd, CallStart, Completion, Reasoning, Text
from tests.support.chat import THINKING_XML
from tests.support.engines import until
from tests.support.models import SMOLLM, tiny_model
from tests.support.serving import HELLO, real_server

OPTIONS = {"device": "cpu", "tune": False, "draft": "off", "disk": "off"}
GREEDY = {"temperature": 0, "max_tokens": 12}
SWITCH = {"type": "object", "properties": {"on": {"type": "boolean"}}, "required": ["on"]}
SWITCH["additionalProperties"] = False
TOOLS = [{"type": "function", "function": {"name": "switch", "parameters": SWITCH}}]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"), template=THINKING_XML)


@pytest.fixture(scope="module")
def llm(path):
    with LLM(path, kv="f16", **OPTIONS) as llm:
        yield llm


def test_a_reply_is_the_servers_and_its_prompt_is_cached(llm, path):
    fields = GREEDY | {"thinking_budget": 3}
    with real_server(path, kv="f16") as server:
        served = server.http.post("/v1/chat/completions", json={"messages": HELLO} | fields).json()
    cold, warm = llm.chat(HELLO, **fields), llm.chat(HELLO, **fields, logprobs=True)
    expected = served["choices"][0]["message"]
    assert (cold.text, cold.reasoning) == (expected["content"], expected["reasoning_content"])
    assert cold.message == {k: v for k, v in expected.items() if v} == warm.message
    assert (cold.finish_reason, cold.usage.output_tokens, len(warm.logprobs)) == ("length", 12, 12)
    assert warm.usage.cached_tokens == served["usage"]["prompt_tokens"] - 1
    assert (llm.model, llm.context) == ("tiny-llama", 4096)


def test_a_stream_gives_its_parts_and_then_the_whole_reply(llm):
    fields = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False}
    *parts, reply = llm.stream(HELLO, temperature=0, thinking_budget=3, **fields)
    assert isinstance(reply, Completion) and reply.finish_reason == "tool_calls"
    [call] = reply.tool_calls
    assert type(json.loads(call.arguments)["on"]) is bool
    assert [p for p in parts if type(p) in (CallStart, CallEnd)] == [CallStart("switch"), CallEnd()]
    for kind, whole in (
        (Reasoning, reply.reasoning),
        (Text, reply.text),
        (Arguments, call.arguments),
    ):
        assert "".join(part.text for part in parts if type(part) is kind) == whole
    result = {"role": "tool", "tool_call_id": call.id, "content": "Done."}
    after = llm.chat([*HELLO, reply.message, result], tools=TOOLS, max_tokens=1)
    assert after.usage.cached_tokens >= reply.usage.prompt_tokens


def test_more_prompts_than_the_queue_holds_come_back_in_order(llm):
    prompts = [f"Number {n % 7}" + "." * (n % 7) for n in range(300)]
    replies = llm.generate([*prompts, [72, 105]], temperature=0, max_tokens=2)
    assert [reply.usage.prompt_tokens for reply in replies] == [*map(len, prompts), 2]
    assert replies[3].text == llm.generate([prompts[3]], temperature=0, max_tokens=2)[0].text


def test_calls_from_several_threads_share_steps(llm, monkeypatch):
    sizes, run = [], Executor.run
    monkeypatch.setattr(Executor, "run", lambda e, r, s: sizes.append(len(r)) or run(e, r, s))
    streams = [llm.stream([{"role": "user", "content": c}], max_tokens=3000) for c in "abc"]
    with ThreadPoolExecutor(3) as threads:
        list(threads.map(next, streams))
    until(lambda: 3 in sizes)
    for stream in streams:
        stream.close()
    until(lambda: all(session.finish_reason for session in llm._engine.snapshot.sessions))
    assert "cancelled" in {session.finish_reason for session in llm._engine.snapshot.sessions}


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda llm: llm.chat(HELLO, temprature=0), "did you mean temperature"),
        (lambda llm: llm.stream(HELLO, top_p=2), "top_p"),
        (lambda llm: llm.chat(HELLO, mirostat=2), "mirostat"),
        (lambda llm: llm.chat([object()]), "JSON"),
        (lambda llm: llm.generate("One"), "a list"),
        (lambda llm: llm.generate(["One", "x" * 5000]), "too long"),
        (lambda llm: LLM("absent.gguf"), "there is no model"),
        (lambda llm: LLM("absent.gguf", kv="k2"), "^kv must be"),
        (lambda llm: LLM("absent.gguf", port=1), "no setting 'port'"),
    ],
)
def test_failures_are_mag_errors_that_name_the_cause(llm, call, cause):
    with pytest.raises(MagError, match=cause):
        call(llm)


def test_closing_ends_calls_and_leaves_no_thread_port_or_memory(path):
    threads = set(threading.enumerate())
    with LLM(path, **OPTIONS) as llm:
        stream = llm.stream(HELLO)
        next(stream)
        assert not [c for c in psutil.Process().net_connections() if c.status == "LISTEN"]
    for call in (lambda: list(stream), lambda: llm.chat(HELLO)):
        with pytest.raises(MagError, match="closed"):
            call()
    assert llm._engine.snapshot.memory.held == 0
    assert set(threading.enumerate()) <= threads


def test_importing_needs_no_torch_and_a_script_that_never_closes_ends_cleanly(path):
    script = f"""if True:
        import sys
        from mag import LLM
        assert "torch" not in sys.modules
        print(LLM({str(path)!r}, device="cpu").generate(["a" * 200], max_tokens=3)[0].finish_reason)
    """
    saved = set((paths.cache_dir() / "prefixes").glob("*"))
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "length\n", "")
    assert set((paths.cache_dir() / "prefixes").glob("*")) > saved


@pytest.mark.weights
def test_a_real_model_answers():
    with LLM(SMOLLM, **OPTIONS) as llm:
        question = [{"role": "user", "content": "What is the capital of France?"}]
        assert "Paris" in llm.chat(question, temperature=0, max_tokens=16).text
