"""What mag does with each field of a request, in one table.

It covers the `openai` and `anthropic` packages, llama.cpp's server, vLLM and Ollama. A field that
would change the reply is honoured or refused. One that nobody defines is ignored, as clients change
weekly.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from enum import Flag, auto
from typing import Any

from mag.server.api.content import mapping, objects
from mag.server.errors import ApiError, Json


class Api(Flag):
    """The APIs that generate text."""

    CHAT = auto()
    COMPLETIONS = auto()
    RESPONSES = auto()
    MESSAGES = auto()
    INFILL = auto()
    OLLAMA_CHAT = auto()
    OLLAMA_GENERATE = auto()


CHAT, COMPLETIONS, RESPONSES, MESSAGES, INFILL, OLLAMA_CHAT, OLLAMA_GENERATE = Api
NOWHERE, ALL = Api(0), ~Api(0)
OLLAMA = OLLAMA_CHAT | OLLAMA_GENERATE
TEMPLATED = CHAT | RESPONSES | MESSAGES | OLLAMA

Neutral = Callable[[Any, Json], bool]  # given a field's value and the whole request


def _empty(value: object, _: Json) -> bool:
    return not value


@dataclass(frozen=True)
class FieldRule:
    """A field is honoured in some APIs. In the others it must be `neutral`, or is refused."""

    honoured: Api
    reason: str  # why it is refused; for a field that is always neutral, why that is so
    neutral: Neutral = _empty
    synonym_of: str = ""  # where both are given, the later row wins


def honoured(apis: Api = ALL, *, synonym_of: str = "") -> FieldRule:
    return FieldRule(apis, "this field belongs to another API", synonym_of=synonym_of)


def ignored(reason: str, *, honoured: Api = NOWHERE) -> FieldRule:
    return FieldRule(honoured, reason, lambda *_: True)


def refused(reason: str, *values: object, honoured: Api = NOWHERE) -> FieldRule:
    """Only `values` pass. If none are given, whatever is empty, zero or false does."""
    return FieldRule(honoured, reason, (lambda value, _: value in values) if values else _empty)


def refused_unless(reason: str, neutral: Neutral, *, honoured: Api = NOWHERE) -> FieldRule:
    return FieldRule(honoured, reason, neutral)


def _at_most(limit: float) -> Neutral:
    return lambda value, _: isinstance(value, int | float) and value <= limit


def _penalises_all_or_nothing(window: object, body: Json) -> bool:
    repetition = body.get("repetition_penalty", body.get("repeat_penalty", 1))
    added = body.get("presence_penalty") or body.get("frequency_penalty")
    return window == -1 or (repetition == 1 and not added)


def _clears_only_thinking(value: object, _: Json) -> bool:
    """Claude Code always sends this edit. Which reasoning stays is up to the template."""
    edits = objects(value.get("edits") if isinstance(value, dict) else value)
    return all(str(edit.get("type")).startswith("clear_thinking") for edit in edits)


def _each(names: str, rule: FieldRule) -> dict[str, FieldRule]:
    return dict.fromkeys(names.split(), rule)


_ONE = "this API has one reply to a request, so send several requests"
_SEVERAL = CHAT | COMPLETIONS | INFILL
_STATELESS = "send the whole history, or previous_response_id to /v1/responses"
_NO_SAMPLER = "mag lacks this sampler: use temperature, top_k, top_p, min_p and the penalties"
_NOT_REPORTED = "mag does not report this"
_OWN_TEMPLATE = "mag renders the model's own template: send a raw prompt to /v1/completions"
_OWN_PARSER = "mag parses the reply by the model's template: /v1/completions gives raw text"
_OF_OLLAMA = "clients send Ollama's fields to its other APIs too, where it ignores them"
_NO_CHOICE = "in this API the model chooses its calls: use /v1/chat/completions"
_COMPACT = "mag never shortens a history, so compact it in the client"

FIELDS: Mapping[str, FieldRule] = {
    # What to answer
    **_each("model stream", honoured()),
    "messages": honoured(CHAT | MESSAGES | OLLAMA_CHAT),
    **_each("input instructions", honoured(RESPONSES)),
    "system": honoured(MESSAGES | OLLAMA),
    "prompt": refused(
        "only /v1/completions takes a prompt, and mag stores none",
        honoured=COMPLETIONS | INFILL | OLLAMA_GENERATE,
    ),
    "prompt_embeds": refused("mag takes text or token ids"),
    "suffix": refused(
        "only /v1/completions takes a suffix", honoured=COMPLETIONS | OLLAMA_GENERATE
    ),
    **_each("input_prefix input_suffix input_extra", honoured(INFILL)),
    "echo": refused("only /v1/completions repeats its prompt", honoured=COMPLETIONS),
    "n": refused(_ONE, 1, honoured=_SEVERAL),
    "n_cmpl": replace(refused(_ONE, 1, honoured=_SEVERAL), synonym_of="n"),
    "best_of": refused_unless(
        "mag does not rank replies: use n with logprobs", lambda v, body: v in (1, body.get("n"))
    ),
    "store": ignored("only Responses has stored state", honoured=RESPONSES),
    "previous_response_id": refused(_STATELESS, honoured=RESPONSES),
    **_each("conversation previous_input_messages", refused(_STATELESS)),
    "background": refused("a reply ends when its client leaves, so stream it"),
    "thread": refused_unless(_STATELESS, lambda v, _: mapping(v).get("type") == "create"),
    "resumption": refused(_STATELESS, {"type": "disabled"}),
    "context_management": refused_unless(_COMPACT, _clears_only_thinking),
    **_each("compaction truncate_prompt_tokens", refused(_COMPACT, -1)),
    **_each(
        "truncation truncation_side n_keep n_discard",
        ignored("it acts on a prompt that is too long, which is refused"),
    ),
    "modalities": refused("mag writes only text", ["text"], []),
    "audio": refused("mag writes only text"),
    "moderation": refused("mag has no moderation model"),
    "lora": refused_unless(
        "mag has no adapters", lambda v, _: not any(one.get("scale") for one in objects(v))
    ),
    # The template
    "chat_template_kwargs": ignored("a raw prompt has no template", honoured=TEMPLATED),
    **_each("documents verbosity", honoured(TEMPLATED)),
    "continue_final_message": honoured(CHAT | MESSAGES),  # Messages always does
    "add_generation_prompt": refused_unless(
        _OWN_TEMPLATE, lambda v, body: bool(v or body.get("continue_final_message"))
    ),
    **_each("chat_template generation_prompt", refused(_OWN_TEMPLATE)),
    "add_special_tokens": refused("the template adds them", honoured=COMPLETIONS),
    # Where the reply ends
    "max_tokens": honoured(),
    **_each("max_output_tokens max_completion_tokens n_predict", honoured(synonym_of="max_tokens")),
    "num_predict": replace(ignored(_OF_OLLAMA, honoured=OLLAMA), synonym_of="max_tokens"),
    **_each("stop stop_token_ids ignore_eos", honoured()),
    "stop_sequences": honoured(synonym_of="stop"),
    "min_tokens": refused_unless(
        "use ignore_eos with max_tokens", lambda v, body: not v or bool(body.get("ignore_eos"))
    ),
    "include_stop_str_in_output": refused_unless(
        "a stop string is never part of the reply",
        lambda v, body: not (v and (body.get("stop") or body.get("stop_sequences"))),
    ),
    **_each(
        "n_indent t_max_predict_ms",
        refused_unless("use max_tokens or stop", _at_most(0), honoured=INFILL),
    ),
    "t_max_prompt_ms": ignored("llama.cpp's server does nothing with it either"),
    "repetition_detection": refused("use max_tokens or the penalties"),
    "output_config.task_budget": refused("use max_tokens"),
    "prompt_cache_options.prewarm": refused("ask for one token to fill the cache"),
    # Sampling
    **_each("temperature top_p top_k min_p seed logit_bias", honoured()),
    **_each("repetition_penalty presence_penalty frequency_penalty", honoured()),
    "repeat_penalty": honoured(synonym_of="repetition_penalty"),
    "repeat_last_n": refused_unless(
        "mag's penalties have no window, so send -1", _penalises_all_or_nothing
    ),
    **_each("typical_p tfs_z", refused(_NO_SAMPLER, 1)),
    **_each("top_n_sigma dynatemp_range", refused_unless(_NO_SAMPLER, _at_most(0))),
    "adaptive_target": refused_unless(_NO_SAMPLER, _at_most(-1e-9)),
    "min_keep": refused(_NO_SAMPLER, 0, 1),
    **_each("mirostat xtc_probability dry_multiplier use_beam_search", refused(_NO_SAMPLER)),
    **_each("watermarking vllm_xargs logits_processors", refused(_NO_SAMPLER)),
    "samplers": refused(
        "mag's order is penalties, temperature, top_k, top_p, min_p", honoured=INFILL
    ),
    **_each("allowed_token_ids bad_words", refused("use logit_bias or a grammar")),
    **_each(
        "mirostat_tau mirostat_eta xtc_threshold dynatemp_exponent adaptive_decay dry_base "
        "dry_allowed_length dry_penalty_last_n dry_sequence_breakers length_penalty",
        ignored("it tunes a sampler that is off"),
    ),
    # Thinking
    **_each("reasoning reasoning_effort thinking enable_thinking", honoured(TEMPLATED)),
    "include_reasoning": honoured(TEMPLATED),
    "thinking_budget": ignored("a raw prompt's reply has no thinking block", honoured=TEMPLATED),
    **_each(
        "thinking_token_budget thinking_budget_tokens reasoning_budget_tokens",
        honoured(TEMPLATED, synonym_of="thinking_budget"),
    ),
    **_each("reasoning.effort reasoning.context", honoured(TEMPLATED)),
    **_each("thinking.type thinking.budget_tokens", honoured(TEMPLATED)),
    "output_config.effort": honoured(MESSAGES),
    "reasoning.mode": refused("mag has only the standard mode", "standard"),
    "reasoning.experimental": refused("mag has only the standard mode"),
    **_each(
        "reasoning.summary reasoning.generate_summary thinking.display thinking.block_binding",
        ignored("reasoning is returned whole and unsigned, for the client to send back"),
    ),
    "reasoning_format": refused(_OWN_PARSER, "auto", "deepseek", "parsed"),
    **_each(
        "reasoning_budget_message reasoning_budget_start_tag reasoning_budget_end_tag "
        "reasoning_budget_end_tags chat_parser chat_format",
        refused(_OWN_PARSER),
    ),
    # Tools
    "tools": honoured(TEMPLATED & ~OLLAMA_GENERATE),
    "tool_choice": refused_unless(
        _NO_CHOICE,
        lambda v, body: v == "auto" or not body.get("tools"),
        honoured=TEMPLATED & ~OLLAMA,
    ),
    "parallel_tool_calls": refused_unless(
        _NO_CHOICE,
        lambda v, body: v is True or not body.get("tools"),
        honoured=TEMPLATED & ~OLLAMA,
    ),
    **_each("functions function_call", honoured(CHAT)),
    "parse_tool_calls": refused(_OWN_PARSER, True),
    "web_search_options": refused("mag cannot search: offer a function that does", None),
    **_each("mcp_servers container", refused("mag runs no tools: offer them as functions")),
    "max_tool_calls": ignored("it limits hosted tools, which are left out"),
    # The form of the answer
    **_each("response_format json_schema grammar structured_outputs", honoured()),
    **_each("guided_json guided_regex guided_choice guided_grammar", honoured()),
    "text": honoured(RESPONSES),
    **_each("text.format text.verbosity", honoured(RESPONSES)),
    **_each("output_config output_config.format output_format", honoured(MESSAGES)),
    **_each(
        "structural_tag structured_outputs.structural_tag grammar_lazy grammar_triggers",
        refused("a grammar holds for the whole answer: use tools for calls"),
    ),
    **_each(
        "guided_whitespace_pattern structured_outputs.whitespace_pattern "
        "structured_outputs.disable_any_whitespace "
        "structured_outputs.disable_additional_properties",
        refused("put this into the schema, or use a grammar"),
    ),
    # What is reported
    "logprobs": honoured(CHAT | COMPLETIONS | RESPONSES | OLLAMA),
    "top_logprobs": honoured(~MESSAGES),
    "n_probs": honoured(~MESSAGES, synonym_of="top_logprobs"),
    "include": ignored("its other values concern hosted tools and encryption", honoured=RESPONSES),
    "stream_options": ignored("usage is always streamed", honoured=CHAT | COMPLETIONS),
    "prompt_logprobs": refused("send echo with logprobs to /v1/completions", None),
    "response_fields": refused(_NOT_REPORTED, honoured=INFILL),
    **_each(
        "post_sampling_probs logprob_token_ids return_tokens return_token_ids "
        "return_tokens_as_token_ids return_token_offsets return_prompt_text "
        "return_weight_versions enable_response_messages",
        refused(_NOT_REPORTED),
    ),
    "skip_special_tokens": refused_unless(
        "a raw prompt's reply keeps the text of special tokens",
        lambda v, body: not (v and (body.get("prompt") or "input_prefix" in body)),
    ),
    **_each(
        "spaces_between_special_tokens preserved_tokens",
        ignored("special tokens are always decoded as they are"),
    ),
    **_each(
        "verbose timings_per_token return_progress sse_ping_interval stream_interval diagnostics "
        "routed_experts_prompt_start reasoning_control",
        ignored("it concerns progress reports"),
    ),
    # Sessions and the cache
    **_each("prompt_cache_key cache_prompt cache_salt", honoured()),
    "session_id": honoured(synonym_of="prompt_cache_key"),
    "metadata": ignored("a label", honoured=RESPONSES | MESSAGES),
    **_each(
        "prediction prompt_cache_options prompt_cache_retention cache_control n_cache_reuse "
        "id_slot priority service_tier speed backend_sampling guided_decoding_backend "
        "kv_transfer_params ec_transfer_params server_timeout_minutes background_options",
        ignored("it affects only speed"),
    ),
    **_each(
        "user safety_identifier request_id storage_routing access_programs inference_geo "
        "billing_policy fallbacks fallback_credit_token user_profile_id workspace_id betas "
        "safeguards",
        ignored("it concerns a vendor's accounts and policies"),
    ),
    # Ollama's own. Its `options` are read as fields
    **_each("options format think keep_alive", ignored(_OF_OLLAMA, honoured=OLLAMA)),
    **_each("raw template context images", ignored(_OF_OLLAMA, honoured=OLLAMA_GENERATE)),
    **_each(
        "num_ctx num_keep truncate shift",
        ignored("the context is the server's, and a prompt that is too long for it is refused"),
    ),
    **_each(
        "numa num_batch num_gpu main_gpu low_vram f16_kv logits_all vocab_only use_mmap use_mlock "
        "embedding_only num_thread draft_num_predict runner",
        ignored("it tunes how Ollama loads a model"),
    ),
    "penalize_newline": ignored("Ollama does nothing with it either"),
    "_debug_render_only": refused(_NOT_REPORTED),
    **_each("width height steps", ignored("it concerns models that draw, which mag lacks")),
    **_each(
        "image media_io_kwargs mm_processor_kwargs mm_payload return_mm_kwargs",
        ignored("it concerns images, which are refused or left out"),
    ),
}


def screened(body: Json, api: Api) -> tuple[Json, dict[str, str]]:
    """The honoured fields under their main names, and the name that the client gave each.

    A null field counts as a missing one.
    """
    body = {name: value for name, value in body.items() if value is not None}
    fields, given = {}, {}
    for name, rule in FIELDS.items():
        outer, _, inner = name.partition(".")
        value = mapping(body.get(outer)).get(inner) if inner else body.get(name)
        if value is None:
            continue
        if api not in rule.honoured:
            if not rule.neutral(value, body):
                raise ApiError(400, f"{name}: {rule.reason}", name)
        elif not inner:
            main = rule.synonym_of or name
            fields[main], given[main] = value, name
    return fields, given
