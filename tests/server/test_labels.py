from mag.engine.status.preview import OutputPreview
from tests.support.serving import HELLO

TOOL = {"type": "function", "function": {"name": "now", "parameters": {"type": "object"}}}
REPLY = "Plan.\n</think>\n\nAsking.\n<tool_call>\n<function=now>\n</function>\n</tool_call>"


def test_a_request_tells_the_engine_how_to_label_its_reply(serve):
    server = serve(REPLY)
    server.http.post("/v1/chat/completions", json={"messages": HELLO, "tools": [TOOL]})
    tail = OutputPreview(server.engine.requests[0].markers)
    tail.add(REPLY)
    text, parts = tail.read()
    assert [(part.kind, text[part.start : part.end].split()[0]) for part in parts] == [
        ("think", "Plan."),
        ("say", "Asking."),
        ("tool", "<function=now>"),
    ]
