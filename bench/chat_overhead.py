"""What a turn costs before the engine sees it: JSON, template, tokens and grammar, in CPU time.

python bench/chat_overhead.py MODEL [--template FILE] [--depth TOKENS]
"""

import argparse
import inspect
import json
import statistics
import time
from pathlib import Path

from mag import library
from mag.chat import ChatFormat, Conversation
from mag.formats import open_checkpoint
from mag.server.api.chat_completions import ChatCompletions
from mag.server.body import parse_object

SOURCE = inspect.getsource(argparse) + inspect.getsource(inspect) + inspect.getsource(statistics)
SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
TOOLS = [
    {"function": {"name": f"read_{i}", "description": SOURCE[:1500], "parameters": SCHEMA}}
    for i in range(12)
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--template", type=Path, help="in place of the model's own")
    parser.add_argument("--depth", type=int, default=65536)
    options = parser.parse_args()
    tokenizer = open_checkpoint(library.resolve(options.model).path).tokenizer
    if options.template:
        tokenizer.chat_template = options.template.read_text()
    messages: list[object] = [{"role": "user", "content": "Read these files."}]

    def add_turn(characters: int) -> None:
        number = len(messages)
        call = {"name": "read_0", "arguments": json.dumps({"path": f"{number}.py"})}
        start = number * 997 % (len(SOURCE) - characters)
        messages.append({"role": "assistant", "tool_calls": [{"id": "1", "function": call}]})
        messages.append({"role": "tool", "content": SOURCE[start : start + characters]})

    def serve(chat: ChatFormat) -> tuple[int, float]:
        body = json.dumps({"messages": messages, "tools": TOOLS}).encode()
        began = time.process_time()
        conversation = ChatCompletions(parse_object(body)).ask.source
        assert isinstance(conversation, Conversation)
        prompt = chat.prompt(conversation)
        chat.constraint(conversation, prompt)
        return len(prompt.tokens), time.process_time() - began

    chat = ChatFormat(tokenizer)
    while serve(chat)[0] < options.depth:
        add_turn(2000)
    tokens, cold = serve(ChatFormat(tokenizer))
    turns = []
    for _ in range(11):
        add_turn(650)
        turns.append(serve(chat))
    added = (turns[-1][0] - tokens) // len(turns)
    warm = statistics.median(seconds for _, seconds in turns)
    print(f"{tokens} tokens, {len(messages)} messages: {cold * 1e3:.0f} ms with nothing remembered")
    print(f"a turn that adds {added} tokens: {warm * 1e3:.1f} ms")


if __name__ == "__main__":
    main()
