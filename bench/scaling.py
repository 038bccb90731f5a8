"""How the work around the engine grows: CPU time and peak memory at a usual size, and at ten times.

python bench/scaling.py MODEL [--template FILE] [requests | replies | refusals ...]

A request is parsed, rendered and tokenised, and its grammar compiled, with nothing remembered.
Memory is the peak of Python's heap, without what the tokenizer and llguidance hold natively.
"""

import argparse
import gc
import inspect
import json
import statistics
import time
import tracemalloc
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from mag import library
from mag.chat import ChatFormat, Conversation, Tool
from mag.chat.calls import GEMMA, JSON, JSON_LIST, PYTHON, XML, CallSyntax
from mag.chat.encoding.tokens import Encoder
from mag.chat.parser import ReplyParser
from mag.chat.templates.traits import Thinking
from mag.engine import Usage
from mag.errors import MagError
from mag.formats import open_checkpoint
from mag.server.api.chat_completions import ChatCompletions
from mag.server.api.dialect import Dialect
from mag.server.api.messages import Messages
from mag.server.api.responses import Responses
from mag.server.body import MAX_BYTES, MAX_CONTAINERS, MAX_VALUES, parse_object
from mag.server.reply import Reply

Json = dict[str, Any]
SOURCE = inspect.getsource(argparse) + inspect.getsource(inspect) + inspect.getsource(statistics)
APIS = {"Chat": ChatCompletions, "Responses": Responses, "Messages": Messages}
# Each tool turn is two messages, and a result's size is in characters.
REQUESTS: dict[str, Callable[[int], tuple[int, int, int]]] = {  # turns, result, tools
    "prompt": lambda times: (10, 20_000 * times, 0),
    "messages": lambda times: (125 * times, 200, 0),
    "tools": lambda times: (1, 200, 30 * times),
}
CALLS: dict[CallSyntax, Callable[[str], str]] = {
    XML: "\n<function=f>\n<parameter=text>\n{}\n</parameter>\n</function>\n".format,
    JSON: lambda text: json.dumps({"name": "f", "arguments": {"text": text}}),
    JSON_LIST: lambda text: json.dumps([{"name": "f", "arguments": {"text": text}}]),
    GEMMA: 'call:f{{text:<|"|>{}<|"|>}}'.format,
    PYTHON: lambda text: f"[f(text={json.dumps(text)})]",
}
CONTEXT = 262_144  # for refusals, which take longer the longer it is
REPLY = 40_000  # characters: a large file, in some 10,000 tokens


def code(characters: int, number: int = 0) -> str:
    start = number * 997 % len(SOURCE)
    return (SOURCE * (characters // len(SOURCE) + 2))[start : start + characters]


def tool(number: int) -> Json:
    properties = {f"{key}{number}": {"type": "string"} for key in ("path", "old", "new")}
    spans = {"type": "array", "items": {"type": "integer", "minimum": number}}
    schema = {"type": "object", "properties": properties | {"spans": spans}}
    return {"name": f"read_{number}", "description": code(1000, number), "parameters": schema}


def request(api: type[Dialect], results: list[str], tools: int) -> bytes:
    items: list[Json] = [{"role": "user", "content": "Read these files."}]
    declared = [tool(number) for number in range(tools)]
    for number, result in enumerate(results):
        key, arguments = f"call_{number}", {"path0": f"{number}.py"}
        call = {"name": "read_0", "arguments": json.dumps(arguments)}
        if api is ChatCompletions:
            items.append({"role": "assistant", "tool_calls": [{"id": key, "function": call}]})
            items.append({"role": "tool", "tool_call_id": key, "content": result})
        elif api is Responses:
            items.append({"type": "function_call", "call_id": key, **call})
            items.append({"type": "function_call_output", "call_id": key, "output": result})
        else:
            use = {"type": "tool_use", "id": key, "name": "read_0", "input": arguments}
            answer = {"type": "tool_result", "tool_use_id": key, "content": result}
            items += [{"role": "assistant", "content": [use]}, {"content": [answer]}]
    for one in declared if api is Messages else ():
        one["input_schema"] = one.pop("parameters")
    history = "input" if api is Responses else "messages"
    return json.dumps({history: items, "tools": declared}).encode()


def prepare(chat: ChatFormat, api: type[Dialect], body: bytes, limit: int | None = None) -> int:
    chat.encoder = Encoder(chat.tokenizer)
    chat.grammars._matchers.clear()
    conversation = api(parse_object(body)).ask.source
    assert isinstance(conversation, Conversation)
    prompt = chat.prompt(conversation, limit)
    chat.constraint(conversation, prompt)
    return len(prompt.tokens)


def parse(syntax: CallSyntax, text: str) -> int:
    """Four characters at a time, as if each token came alone."""
    tools = [Tool("f", parameters={"properties": {"text": {"type": "string"}}})]
    parser = ReplyParser(syntax, tools, Thinking("<think>", "</think>"), opened=False)
    reply = Reply(Usage(0, 0, 0))
    for start in range(0, len(text), 4):
        for delta in parser.feed(text[start : start + 4]):
            reply.add(delta)
    for delta in parser.finish(whole=True):
        reply.add(delta)
    return len(text)


def seconds(work: Callable[[], int]) -> float:
    gc.collect()
    began = time.process_time()
    work()
    return time.process_time() - began


def compare(name: str, make: Callable[[int], Callable[[], int]]) -> None:
    rows = []
    for work in (make(1), make(10)):
        least = min(seconds(work) for _ in range(3))
        tracemalloc.start()
        size = work()
        rows.append((size, least * 1e3, tracemalloc.get_traced_memory()[1] / 2**20))
        tracemalloc.stop()
    (size, ms, mib), (more, more_ms, more_mib) = rows
    print(
        f"{name:30} {size:7} {more:8} {ms:7.1f} {more_ms:7.1f} {more_ms / ms:5.1f}x "
        f"{mib:6.2f} {more_mib:6.2f} {more_mib / mib:5.1f}x",
        flush=True,
    )


def heading(unit: str) -> None:
    print(f"{'':30} {unit:>16} {'ms':>15} {'':6} {'MiB':>13}")


def requests(chat: ChatFormat) -> None:
    def make(api: type[Dialect], grows: str, times: int) -> Callable[[], int]:
        turns, size, tools = REQUESTS[grows](times)
        return partial(
            prepare, chat, api, request(api, [code(size, i) for i in range(turns)], tools)
        )

    heading("tokens")
    for grows in REQUESTS:
        for name, api in APIS.items():
            compare(f"{grows}, {name}", partial(make, api, grows))


def replies(chat: ChatFormat) -> None:
    def calls(syntax: CallSyntax, size: int, count: int) -> Callable[[], int]:
        call = syntax.opener + CALLS[syntax](code(size)) + syntax.closer
        return partial(parse, syntax, call * count)

    heading("characters")
    for name, start in (("text", ""), ("reasoning", "<think>")):
        compare(name, lambda times, s=start: partial(parse, XML, s + code(REPLY * times)))
    for syntax in CALLS:
        name = type(syntax).__name__
        compare(f"an argument, {name}", lambda times, s=syntax: calls(s, REPLY * times, 1))
        compare(f"many calls, {name}", lambda times, s=syntax: calls(s, 100, 50 * times))


def refusals(chat: ChatFormat) -> None:
    """Each body is as large as the limit on bytes, or the next limit, lets it be."""

    def refuse(body: bytes, causes: list[str]) -> int:
        try:
            return prepare(chat, ChatCompletions, body, CONTEXT)
        except MagError as error:
            causes.append(str(error))
            return 0

    hello, room, most = [{"content": "Hello."}], MAX_BYTES * 9 // 10, MAX_CONTAINERS - 8
    call = {"name": "f", "arguments": json.dumps({"a": [[]] * (room // 4)})}
    bodies: dict[str, Callable[[], Json]] = {
        "one long text": lambda: {"messages": [code(room)]},
        "one long word": lambda: {"messages": ["a" * room]},
        "many short messages": lambda: {"messages": hello * most},
        "many long messages": lambda: {"messages": [code(500)] * (room // 600)},
        "many tools": lambda: {"messages": hello, "tools": [tool(0)] * (room // 1400)},
        "a large schema": lambda: {
            "messages": hello,
            "tools": [{"name": "f", "parameters": {"enum": [0] * (MAX_VALUES - 8)}}],
        },
        "long arguments": lambda: {"messages": [{"role": "assistant", "tool_calls": [call]}]},
        "many values": lambda: {"messages": hello, "x": [0] * (room // 3)},
        "many lists": lambda: {"messages": hello, "x": [[]] * (room // 4)},
        "many wrong tools": lambda: {"messages": hello, "tools": [0] * most},
        "many wrong biases": lambda: {"messages": hello, "logit_bias": dict.fromkeys(range(most))},
    }
    print(f"{'':30} {'MiB':>7} {'ms':>8}")
    for name, make in bodies.items():
        body, causes = json.dumps(make()).encode(), list[str]()
        ms = min(seconds(partial(refuse, body, causes)) for _ in range(3)) * 1e3
        cause = causes[0][:60] if causes else "accepted"
        print(f"{name:30} {len(body) / 2**20:7.1f} {ms:8.0f}  {cause}", flush=True)


def main() -> None:
    parts = {part.__name__: part for part in (requests, replies, refusals)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("parts", nargs="*", metavar="part", default=[*parts])
    parser.add_argument("--template", type=Path, help="in place of the model's own")
    options = parser.parse_intermixed_args()
    tokenizer = open_checkpoint(library.resolve(options.model).path).tokenizer
    if options.template:
        tokenizer.chat_template = options.template.read_text()
    for name in options.parts:
        parts[name](ChatFormat(tokenizer))


if __name__ == "__main__":
    main()
