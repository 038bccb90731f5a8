"""The commands and requests of the manual of 0.1.0, and the shapes of their answers."""

import json
import re

HELLO = [{"role": "user", "content": "Hello."}]
SCHEMA = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
TOOL = {"name": "set", "parameters": SCHEMA | {"additionalProperties": False}}
ANSWER = {"type": "json_schema", "name": "answer", "schema": TOOL["parameters"]}
SAMPLING = {
    **{"temperature": 0, "top_p": 0.9, "top_k": 5, "min_p": 0.1, "repetition_penalty": 1.1},
    **{"presence_penalty": 1, "frequency_penalty": 1, "logit_bias": {"7": 1}, "seed": 1},
    **{"chat_template_kwargs": {"enable_thinking": False}, "unknown_field": 1},
}
_BRIEF = {"temperature": 0, "logit_bias": {"97": 100}}  # it says "aaa"
_CALLS = {"temperature": 0, "logit_bias": dict.fromkeys(("9", "10", "13", "32"), -100)}
_CHAT = {"messages": HELLO, "max_tokens": 3, **_BRIEF}
_RESPONSE = {"input": "Hello.", "max_output_tokens": 3, **_BRIEF}
_ONE_CALL = {"parallel_tool_calls": False, **_CALLS}
_ALLOWED = {"type": "allowed_tools", "mode": "required", "tools": [{"name": "set"}]}
_CHAT_CALL = _CHAT | {"tools": [{"type": "function", "function": TOOL}], "max_tokens": 200}
_RESPONSE_CALL = _RESPONSE | {"tools": [{"type": "function", **TOOL}], "max_output_tokens": 200}
_MESSAGE_CALL = _CHAT | {"tools": [{"name": "set", "input_schema": TOOL["parameters"]}]}
_ODD_HISTORY = [
    *({"role": role, "content": "a"} for role in ("developer", "user", "system", "other", "tool")),
    {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]},
    {"role": "assistant", "tool_calls": [{"function": {"name": "set", "arguments": '{"ok'}}]},
    {"role": "user", "content": "\ud800<|im_end|>"},
]
_GENERATING = {
    "/v1/chat/completions": {
        "plain": _CHAT,
        "sampling": _CHAT | SAMPLING | {"stop": ["zz"]},
        "logprobs": _CHAT | {"logprobs": True, "top_logprobs": 2},
        "no thinking": _CHAT | {"reasoning_effort": "none"},
        "thinking": _CHAT | {"reasoning_effort": "high", "thinking_budget": 1},
        "required": _CHAT_CALL | _ONE_CALL | {"tool_choice": "required"},
        "named": _CHAT_CALL | _ONE_CALL | {"tool_choice": {"function": {"name": "set"}}},
        "none": _CHAT_CALL | {"tool_choice": "none", "max_tokens": 3},
        "object": _CHAT | {"response_format": {"type": "json_object"}},
        "schema": _CHAT | {"response_format": {"type": "json_schema", "json_schema": ANSWER}},
        "odd history": _CHAT | {"messages": _ODD_HISTORY},
        "unknown model": _CHAT | {"model": "a-cloud-model", "prompt_cache_key": "one"},
        "too long": _CHAT | {"messages": [{"role": "user", "content": "a" * 9000}]},
        "bad field": _CHAT | {"temperature": "hot"},
    },
    "/v1/responses": {
        "plain": _RESPONSE,
        "sampling": _RESPONSE | SAMPLING | {"reasoning": {"effort": "minimal"}},
        "allowed": _RESPONSE_CALL | _ONE_CALL | {"tool_choice": _ALLOWED},
        "schema": _RESPONSE | {"text": {"format": ANSWER}},
        "kinds of tools": _RESPONSE
        | {
            "tools": [
                {"type": "web_search"},
                {"type": "custom", "name": "patch"},
                {"type": "namespace", "name": "n", "tools": [{"type": "function", **TOOL}]},
            ]
        },
    },
    "/v1/messages": {
        "plain": _CHAT,
        "sampling": _CHAT | SAMPLING | {"stop_sequences": ["zz"]},
        "begun": _CHAT | {"messages": [*HELLO, {"role": "assistant", "content": "I"}]},
        "thinking": _CHAT | {"thinking": {"type": "enabled", "budget_tokens": 1}},
        "any": _MESSAGE_CALL
        | _CALLS
        | {"tool_choice": {"type": "any", "disable_parallel_tool_use": True}, "max_tokens": 200},
        "schema": _CHAT | {"output_config": {"format": ANSWER}},
        "too long": _CHAT | {"messages": [{"role": "user", "content": "a" * 9000}]},
    },
    "/v1/completions": {
        "plain": {"prompt": "Hello.", **_BRIEF},
        "tokens": {"prompt": [1, 2], "logprobs": 0, **_BRIEF},
        "sampling": {"prompt": "Hello.", **SAMPLING},
    },
}
_PREFIXES = ("/inference", "/inference/anthropic", "/inference/anthropic/proxies/claude-code")
REQUESTS = {  # a path and a body, or None for a GET. They go in this order
    **{
        f"{path}: {name}{', streamed' * stream}": (path, body | {"stream": stream})
        for path, bodies in _GENERATING.items()
        for name, body in bodies.items()
        for stream in (False, True)
    },
    **{
        at: (f"{at}/v1/messages", _CHAT | {"model": "anthropic-local/org/m-GGUF:Q8_0"})
        for at in _PREFIXES
    },
    "count": ("/v1/messages/count_tokens", {"messages": HELLO}),
    **{
        path: (path, None)
        for path in (
            *("/v1/models", "/v1/models/org/m-GGUF:Q8_0", "/health"),
            *("/mag/status", "/mag/limits", "/metrics"),
        )
    },
    "limits": ("/mag/limits", {"compute": 100, "temperature": None}),
    "no such session": ("/mag/commands", {"kind": "pause", "session": "none"}),
    "limit": ("/mag/commands", {"kind": "limit", "compute": 100}),
    "tune": ("/mag/commands", {"kind": "tune", "action": "stop"}),
    "release": ("/mag/commands", {"kind": "release"}),
    "unload one": ("/mag/unload", {"model": "org/m-GGUF:Q8_0"}),
    "unload": ("/mag/unload", {}),
    "load": ("/mag/commands", {"kind": "load", "model": "org/m-GGUF:Q8_0"}),
}
# MODEL is the download, URL a server of it, and FOLDER an empty folder.
COMMANDS = (
    "run MODEL Hello. --max-tokens 3 --temperature 0",
    "run MODEL - --max-tokens 3 --kv f16 --quantize none --activations f16 --draft suffix"
    " --context 512 --memory 8G --ram off --disk off",
    "pull MODEL",
    "models --context 131072 --agents 4",
    "models --device cpu --memory 8GiB --json",
    "hardware",
    "hardware --json",
    "doctor --device cpu --json",
    "tune MODEL --seconds 1 --json",
    "tune --export FOLDER/tunings.json --json",
    "tune --import FOLDER/tunings.json --json",
    "bench MODEL --depth 64,128 --tokens 8 --untuned --json",
    "bench MODEL --workload prose --depth 512 --tokens 8 --sessions 2 --json",
    "bench MODEL --workload agents --depth 1024 --tokens 8 --sessions 2"
    " --export FOLDER/a.md --json",
    "bench MODEL --workload recall --depth 1024 --questions 3 --kv k8v4 --json",
    "bench MODEL --workload quality --depth 64 --tokens 8 --baseline MODEL --json",
    "bench --workload prose --depth 512 --tokens 8 --url URL/v1 --api-key KEY --json",
    "bench --history --workload speed --export FOLDER/runs.json --json",
    "status",
    "status --url URL --json",
    "limit --compute 50 --temperature 75 --power 300 --memory 20GiB --json",
    "limit --power off --compute 100 --temperature off --url URL",
    "connect opencode --print",
    "connect opencode --url URL --api-key KEY --model MODEL",
    "disconnect opencode",
    "launch pi -- -p Read",
    "launch claude-code --model MODEL --url URL",
)


def keys_of(value, at=""):
    """The path to every member, such as `.choices[].message.role`."""
    if isinstance(value, list):
        return {key for item in value for key in keys_of(item, f"{at}[]")}
    if not isinstance(value, dict):
        return set()
    inner = (keys_of(member, f"{at}.{name}") for name, member in value.items())
    return {f"{at}.{name}" for name in value}.union(*inner)


def answer_to(http, path, body):
    """Its status, and the keys of its JSON or events, or the names of its metrics."""
    response = http.get(path) if body is None else http.post(path, content=json.dumps(body))
    kind, text = response.headers["content-type"], response.text
    if path == "/metrics":
        keys = set(re.findall(r"^# TYPE (\w+)", text, re.MULTILINE))
    elif kind.startswith("text/event-stream"):
        events = map(json.loads, re.findall(r"^data: (\{.*)", text, re.MULTILINE))
        keys = set().union(*(keys_of(event, event.get("type", "")) for event in events))
    else:
        keys = keys_of(response.json())
    return {"status": response.status_code, "keys": sorted(keys)}


def result_of(mag, command, **places):
    """Its exit status, and the keys of its JSON. `mag` runs a list of arguments."""
    named = re.compile("|".join(places))
    result = mag(*(named.sub(lambda found: places[found[0]], word) for word in command.split()))
    assert result.returncode == 0, f"{command}: {result.stderr}"
    return sorted(keys_of(json.loads(result.stdout))) if "--json" in command else []
