"""A field that would change the reply is honoured or refused, never dropped."""

import math

import ollama._types
import pytest
from anthropic.types import message_count_tokens_params, message_create_params
from anthropic.types.beta import BetaOutputConfigParam, BetaThinkingConfigEnabledParam
from anthropic.types.beta import message_create_params as beta_params
from openai.types import completion_create_params
from openai.types.chat import completion_create_params as chat_params
from openai.types.responses import ResponseTextConfigParam, response_create_params
from openai.types.shared_params import Reasoning

from mag.chat.conversation import TextGrammar
from mag.server.api.chat_completions import ChatCompletions
from mag.server.api.completions import Completions
from mag.server.api.fields import FIELDS, Api
from mag.server.api.infill import Infill
from mag.server.api.messages import Messages
from mag.server.api.ollama import OllamaChat, OllamaGenerate
from mag.server.api.responses import Responses
from mag.server.errors import ApiError
from tests.support.chat import READ
from tests.support.serving import HELLO, ROUTES, anthropic_tool, events, function

DIALECTS = {
    Api.CHAT: (ChatCompletions, {"messages": HELLO}),
    Api.COMPLETIONS: (Completions, {"prompt": "Hello."}),
    Api.RESPONSES: (Responses, {"input": "Hello."}),
    Api.MESSAGES: (Messages, {"messages": HELLO}),
    Api.INFILL: (Infill, {"input_prefix": "a", "input_suffix": "b"}),
    Api.OLLAMA_CHAT: (OllamaChat, {"messages": HELLO, "stream": False}),
    Api.OLLAMA_GENERATE: (OllamaGenerate, {"prompt": "Hello.", "stream": False}),
}
RAW = Api.COMPLETIONS | Api.INFILL
CHAT = "/v1/chat/completions"
SCHEMA = {"type": "array"}
FORMAT = {"type": "json_schema", "schema": SCHEMA}
BEGUN = [*HELLO, {"role": "assistant", "content": "It is"}]
TOOLS = {"tools": [function(READ) | anthropic_tool(READ)]}
# For each honoured field, a value that is not its default.
VALUES = {
    **dict.fromkeys(("model", "input", "instructions", "system", "prompt"), "x"),
    **dict.fromkeys(("prompt_cache_key", "session_id", "cache_salt", "guided_regex"), "x"),
    **dict.fromkeys(("stream", "ignore_eos", "logprobs", "continue_final_message"), True),
    **dict.fromkeys(("cache_prompt", "include_reasoning", "parallel_tool_calls"), False),
    **dict.fromkeys(("max_tokens", "max_output_tokens", "max_completion_tokens", "n_predict"), 3),
    **dict.fromkeys(("top_k", "seed", "top_logprobs", "n_probs", "thinking_budget"), 3),
    **dict.fromkeys(("thinking_token_budget", "thinking_budget_tokens"), 3),
    **dict.fromkeys(("reasoning_budget_tokens", "thinking.budget_tokens"), 3),
    **dict.fromkeys(("temperature", "top_p", "min_p", "repetition_penalty", "repeat_penalty"), 0.5),
    **dict.fromkeys(("presence_penalty", "frequency_penalty"), 0.5),
    **dict.fromkeys(("stop", "stop_sequences", "guided_choice"), ("x",)),
    **dict.fromkeys(("verbosity", "text.verbosity", "reasoning_effort"), "low"),
    **dict.fromkeys(("reasoning.effort", "output_config.effort"), "low"),
    **dict.fromkeys(("response_format", "text.format", "output_format"), FORMAT),
    **{name: {"format": FORMAT} for name in ("text", "output_config")},
    **dict.fromkeys(("json_schema", "guided_json"), SCHEMA),
    **dict.fromkeys(("grammar", "guided_grammar"), 'root ::= "x"'),
    **dict.fromkeys(("suffix", "input_prefix", "input_suffix"), "x"),
    **dict.fromkeys(("n", "n_cmpl", "n_indent", "t_max_predict_ms"), 3),
    "input_extra": [{"text": "x"}],
    **{"options": {"top_k": 3}, "num_predict": 3, "format": "json", "think": True, "raw": True},
    **{"template": "{{ .Prompt }}", "context": [1], "images": ["eA=="]},
    "samplers": ["top_k"],
    "output_config.format": FORMAT,
    "structured_outputs": {"json": SCHEMA},
    "messages": BEGUN,
    "chat_template_kwargs": {"a": 1},
    "documents": [{"text": "x"}],
    "stop_token_ids": [1],
    "logit_bias": {"1": 1},
    "enable_thinking": True,
    "add_special_tokens": False,
    "reasoning": {"enabled": True},
    "reasoning.context": "all_turns",
    "thinking": {"type": "enabled"},
    "thinking.type": "adaptive",
    "tools": TOOLS["tools"],
    "functions": [function(READ)],
    "function_call": "none",
    "tool_choice": "none",
    "include": ["message.output_text.logprobs"],
}
IN_THE_REPLY = {"echo", "stream_options", "metadata", "response_fields"}  # and so not in the `Ask`
OF_THE_ROUTE = {"store", "previous_response_id", "keep_alive"}  # nor are these


def ask(api=Api.CHAT, **fields):
    dialect, body = DIALECTS[api]
    return dialect(body | fields).ask


def nested(name, value):
    outer, _, inner = name.partition(".")
    value = list(value) if isinstance(value, tuple) else value
    return {outer: {inner: value} if inner else value}


@pytest.mark.parametrize(
    ("prefix", "params"),
    [
        ("", chat_params.CompletionCreateParamsStreaming),
        ("", completion_create_params.CompletionCreateParamsStreaming),
        ("", response_create_params.ResponseCreateParamsStreaming),
        ("", message_create_params.MessageCreateParamsStreaming),
        ("", beta_params.MessageCreateParamsStreaming),
        ("", message_count_tokens_params.MessageCountTokensParams),
        ("", ollama._types.Options),
        ("", ollama._types.BaseGenerateRequest),
        ("", ollama._types.ChatRequest),
        ("", ollama._types.GenerateRequest),
        ("reasoning.", Reasoning),
        ("text.", ResponseTextConfigParam),
        ("output_config.", BetaOutputConfigParam),
        ("thinking.", BetaThinkingConfigEnabledParam),
    ],
)
def test_the_table_has_every_field_of_the_official_clients(prefix, params):
    names = {prefix + name for name in params.__annotations__}
    assert names and names - FIELDS.keys() == set()


@pytest.mark.parametrize("api", Api)
def test_every_honoured_field_changes_what_is_asked(api):
    for name, rule in FIELDS.items():
        if api not in rule.honoured or name in IN_THE_REPLY | OF_THE_ROUTE:
            continue
        if (name, api) == ("continue_final_message", Api.MESSAGES):
            assert ask(api, messages=BEGUN, continue_final_message=True).source.reply_start
            continue
        base = {"messages": BEGUN} if name == "continue_final_message" else {}
        value = {"type": "none"} if (name, api) == ("tool_choice", Api.MESSAGES) else VALUES[name]
        assert ask(api, **base | nested(name, value)) != ask(api, **base), name


CHANGING = {
    **{"n": 2, "best_of": 2, "suffix": "x", "previous_response_id": "r", "background": True},
    **{"modalities": ["text", "audio"], "web_search_options": {}, "moderation": {"model": "m"}},
    **{"mcp_servers": [{"url": "u"}], "thread": {"type": "continue"}, "reasoning.mode": "pro"},
    **{"context_management": {"edits": [{"type": "compact_20260112"}]}, "min_tokens": 5},
    **{"mirostat": 2, "typical_p": 0.5, "top_n_sigma": 1, "dry_multiplier": 0.8, "n_indent": 4},
    **{"xtc_probability": 0.5, "lora": [{"id": 0, "scale": 1}], "reasoning_format": "none"},
    **{"use_beam_search": True, "bad_words": ["x"], "prompt_logprobs": 0, "chat_template": "x"},
    **{"add_generation_prompt": False, "truncate_prompt_tokens": 9, "adaptive_target": 0},
    "structured_outputs.structural_tag": "{}",
}
HONOURED_IN = {
    "n": Api.CHAT | RAW,
    "suffix": Api.COMPLETIONS | Api.OLLAMA_GENERATE,
    "n_indent": Api.INFILL,
}
NEUTRAL = {
    **{"n": 1, "best_of": 1, "suffix": "", "background": False, "modalities": ["text"]},
    **{"mirostat": 0, "mirostat_tau": 5, "typical_p": 1.0, "top_n_sigma": -1, "dry_multiplier": 0},
    **{"dry_base": 1.75, "xtc_probability": 0, "xtc_threshold": 0.1, "repeat_last_n": 64},
    **{"lora": [{"id": 0, "scale": 0}], "reasoning_format": "auto", "min_tokens": 0, "echo": False},
    **{"use_beam_search": False, "bad_words": [], "add_generation_prompt": True, "grammar": ""},
    **{"truncation": "auto", "store": True, "user": "u", "tools": [], "seed": -1, "audio": None},
    **{"context_management": {"edits": [{"type": "clear_thinking_20251015"}]}, "made_up": 1},
    **{"response_format": {"type": "text"}, "verbosity": None, "adaptive_target": -1},
}


@pytest.mark.parametrize("api", Api)
def test_only_a_value_that_would_change_the_reply_is_refused(api):
    assert ask(api, **NEUTRAL) == ask(api)
    for name, value in CHANGING.items():
        if api in HONOURED_IN.get(name, ()):
            continue
        with pytest.raises(ApiError, match=f"^{name.partition('.')[0]}[:.]") as caught:
            ask(api, **nested(name, value))
        assert caught.value.status == 400 and name.startswith(caught.value.param)


@pytest.mark.parametrize(
    ("api", "fields", "param"),
    [
        (Api.CHAT, {"system": "Be brief."}, "system"),
        (Api.COMPLETIONS, TOOLS, "tools"),
        (Api.RESPONSES, {"prompt": {"id": "pmpt_1"}}, "prompt"),
        (Api.MESSAGES, {"logprobs": True}, "logprobs"),
        (Api.COMPLETIONS, {"echo": True, "suffix": "x"}, "echo"),
        (Api.COMPLETIONS, {"prompt": [1], "suffix": "x"}, "suffix"),
        (Api.COMPLETIONS, {"prompt": ["a", ""]}, "prompt"),
        (Api.COMPLETIONS, {"prompt": [1, "a"]}, "prompt"),
        (Api.COMPLETIONS, {"prompt": ["a"] * 129}, "prompt"),
        (Api.COMPLETIONS, {"prompt": ["a"] * 65, "n_cmpl": 2}, "n_cmpl"),
        (Api.CHAT, {"n": 129}, "n"),
        (Api.CHAT, {"n": 0}, "n"),
        (Api.CHAT, {"n": 2, "best_of": 3}, "best_of"),
        (Api.CHAT, {"input_suffix": "x"}, "input_suffix"),
        (Api.INFILL, {"input_suffix": None}, "input_suffix"),
        (Api.INFILL, {"input_extra": [{"filename": "a"}]}, "input_extra"),
        (Api.INFILL, {"input_extra": [{"text": ""}] * 1025}, "input_extra"),
        (Api.INFILL, {"samplers": ["xtc"]}, "samplers"),
        (Api.INFILL, {"samplers": ["top_p", "top_k"]}, "samplers"),
        (Api.CHAT, {"repeat_penalty": 1.1, "repeat_last_n": 64}, "repeat_last_n"),
        (Api.CHAT, {"stop": "x", "include_stop_str_in_output": True}, "include_stop_str_in_output"),
        (Api.CHAT, {"continue_final_message": True}, "continue_final_message"),
        (Api.CHAT, {"guided_json": "{"}, "guided_json"),
        (Api.CHAT, {"json_schema": SCHEMA, "guided_regex": "a"}, "guided_regex"),
        (Api.CHAT, {"n_predict": "many"}, "n_predict"),
        (Api.RESPONSES, {"max_output_tokens": 0}, "max_output_tokens"),
    ],
)
def test_a_refusal_names_the_field_as_the_client_did(api, fields, param):
    with pytest.raises(ApiError, match=param) as caught:
        ask(api, **fields)
    assert caught.value.param == param


@pytest.mark.parametrize("api", Api)
def test_special_values_mean_what_llama_cpp_and_vllm_say(api):
    for name in ("max_tokens", "n_predict"):
        assert ask(api, **{name: -1}).max_tokens is None
    assert ask(api, seed=-1).sampling.seed is None
    for biases in ([[7, False], [8, 2]], {"7": False, "8": 2}):
        assert ask(api, logit_bias=biases).sampling.logit_bias == {7: -100, 8: 2}
    if api not in RAW:
        assert ask(api, thinking_token_budget=-1).source.thinking_budget is None


@pytest.mark.parametrize("api", Api)
@pytest.mark.parametrize(
    ("fields", "wanted"),
    [
        ({"guided_json": '{"type": "array"}'}, SCHEMA),
        ({"json_schema": {}}, {}),
        ({"response_format": {"type": "json_object", "schema": SCHEMA}}, SCHEMA),
        ({"structured_outputs": {"json_object": True}}, {"type": "object"}),
        ({"structured_outputs": {"regex": "a+"}}, TextGrammar("regex", "a+")),
        ({"grammar": 'root ::= "a"'}, TextGrammar("gbnf", 'root ::= "a"')),
        ({"guided_grammar": 'start: "a"'}, TextGrammar("lark", 'start: "a"')),
    ],
)
def test_each_way_to_ask_for_a_format_is_understood(api, fields, wanted):
    asked = ask(api, **fields)
    assert (asked.output.wanted if api in RAW else asked.source.answer_format) == wanted


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    ("fields", "fits"),
    [
        ({"guided_json": SCHEMA}, "[1]"),
        ({"grammar": 'root ::= "yes" | "no"'}, "no"),
        ({"guided_choice": ['a "b"', "é.*"]}, "é.*"),
    ],
)
def test_the_engine_is_told_the_format(serve, route, fields, fits):
    server = serve(fits)
    thinking = {"chat_template_kwargs": {"enable_thinking": False}}
    assert server.http.post(route, json=ROUTES[route] | fields | thinking).status_code == 200
    server.engine.script = "éa"
    assert "forbids" in server.http.post(route, json=ROUTES[route] | fields | thinking).text


def test_the_engine_is_told_about_stop_tokens_and_the_cache(serve):
    server = serve()
    stops = server.engine.served.tokenizer.stop_ids
    for fields in (
        {"ignore_eos": True, "min_tokens": 9},
        {"cache_prompt": False},
        {"cache_salt": "mine", "stop_token_ids": list(stops)},
    ):
        assert server.http.post(CHAT, json={"messages": HELLO} | fields).status_code == 200
    assert server.engine.requests[0].sampling.logit_bias == dict.fromkeys(stops, -math.inf)
    assert [request.reuse_prefix for request in server.engine.requests] == [True, False, False]
    refused = server.http.post(CHAT, json={"messages": HELLO, "stop_token_ids": [5]})
    assert refused.json()["error"]["param"] == "stop_token_ids"


def test_the_model_is_told_what_a_field_says_in_words(serve):
    server = serve("</think>[]")
    form = {"type": "json_schema", "json_schema": {"schema": SCHEMA, "description": "Ports."}}
    fields = {"verbosity": "low", "documents": [{"text": "Dover"}], "response_format": form}
    server.http.post(CHAT, json={"messages": [HELLO[0] | {"name": "Ann"}]} | fields)
    system, _, rest = server.engine.prompt_text().partition("<|im_end|>")
    assert all(word in system for word in ("brief", "Ports.", "Dover")) and "Ann: Hello." in rest


def test_a_reply_goes_on_from_the_last_message_if_asked_to(serve):
    server = serve(" 4.")
    fields = {"messages": BEGUN, "continue_final_message": True, "add_generation_prompt": False}
    assert server.http.post(CHAT, json=fields).json()["choices"][0]["message"]["content"] == " 4."
    assert server.engine.prompt_text().endswith("It is")


@pytest.mark.parametrize("stream", [False, True])
def test_reasoning_can_be_left_out_and_a_prompt_repeated(serve, stream):
    http = serve("Plan.</think>Hi.").http
    text = http.post(
        CHAT, json={"messages": HELLO, "include_reasoning": False, "stream": stream}
    ).text
    assert "reasoning_content" not in text and '"content":"H' in text
    response = http.post("/v1/completions", json={"prompt": "So ", "echo": True, "stream": stream})
    parts = list(events(response.iter_lines()))[:-1] if stream else [response.json()]
    assert "".join(part["choices"][0]["text"] for part in parts) == "So Plan.</think>Hi."


def test_a_raw_prompt_can_do_without_its_first_token(serve):
    server = serve()
    server.engine.served.tokenizer.add_bos = True
    for prompt, add in (("a", True), ("a", False), ("<|endoftext|>a", False)):
        server.http.post("/v1/completions", json={"prompt": prompt, "add_special_tokens": add})
    texts = list(map(server.engine.prompt_text, range(3)))
    assert texts == ["<|endoftext|>a", "a", "<|endoftext|>a"]


def test_a_limit_of_nothing_only_fills_the_cache(serve):
    server = serve("Hi.")
    message = server.anthropic.messages.create(model="m", messages=HELLO, max_tokens=0)
    assert (message.content, message.stop_reason) == ([], "max_tokens")
    assert message.usage.output_tokens == 0 and server.engine.requests[0].max_tokens == 1
