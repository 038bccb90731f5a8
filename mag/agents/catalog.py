"""The agents, and the settings that each needs."""

import json
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from mag.agents.description import Agent, File, Launch, Target
from mag.agents.editing import nested
from mag.errors import MagError
from mag.paths import write_atomically

_PATIENCE_MS = 1_800_000  # a long prompt on a CPU can take many minutes


def _claude_environment(target: Target) -> dict[str, str]:
    tiers = [f"ANTHROPIC_DEFAULT_{tier}_MODEL" for tier in ("HAIKU", "SONNET", "OPUS")]
    return {
        "ANTHROPIC_BASE_URL": target.url,
        "ANTHROPIC_AUTH_TOKEN": target.key,
        **dict.fromkeys(["ANTHROPIC_MODEL", *tiers], target.model),
        # Any of these would send prompts to that cloud, whatever the URL says.
        **{f"CLAUDE_CODE_USE_{cloud}": "0" for cloud in ("BEDROCK", "VERTEX", "FOUNDRY")},
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(target.context),
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(target.output),
        "CLAUDE_CODE_ATTRIBUTION_HEADER": "0",
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        "ENABLE_TOOL_SEARCH": "false",  # a tool that is loaded later changes the cached prefix
        "CLAUDE_STREAM_IDLE_TIMEOUT_MS": str(_PATIENCE_MS),
        "API_TIMEOUT_MS": str(2 * _PATIENCE_MS),
    }


def _claude(target: Target) -> list[File]:
    environment = _claude_environment(target)
    return [File(("settings.json",), {("env", key): value for key, value in environment.items()})]


def _launch_claude(target: Target, folder: Path) -> Launch:
    """The user's settings outrank the environment, and `--settings` outranks them."""
    environment, path = _claude_environment(target), folder / "settings.json"
    write_atomically(path, json.dumps({"env": environment}).encode())
    return Launch(("--settings", str(path)), environment)


def _codex_settings(target: Target, **key: Any) -> dict[tuple[str, ...], Any]:
    provider = {"name": "mag", "base_url": target.v1, "wire_api": "responses", **key}
    return {
        ("model",): target.model,
        ("model_provider",): "mag",
        ("model_context_window",): target.context,
        ("model_providers", "mag"): provider,
    }


def _codex(target: Target) -> list[File]:
    key = {"http_headers": {"Authorization": f"Bearer {target.key}"}} if target.api_key else {}
    return [File(("config.toml",), _codex_settings(target, **key))]


def _launch_codex(target: Target, _: Path) -> Launch:
    settings = _codex_settings(target, env_key="MAG_CODEX_KEY")  # others can read a command line
    for name, value in settings.pop(("model_providers", "mag")).items():
        settings["model_providers", "mag", name] = value
    flags = [
        ("-c", f"{'.'.join(keys)}={json.dumps(value, ensure_ascii=False)}")
        for keys, value in settings.items()
    ]
    return Launch(sum(flags, ()), {"MAG_CODEX_KEY": target.key})


def _opencode(target: Target) -> list[File]:
    model: dict[str, Any] = {"limit": {"context": target.context, "output": target.output}}
    if target.images:
        model |= {
            "attachment": True,
            "modalities": {"input": target.modalities, "output": ["text"]},
        }
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "name": "mag",
        "options": {"baseURL": target.v1, "apiKey": target.key},
        "models": {target.model: model},
    }
    entries = {("model",): f"mag/{target.model}", ("provider", "mag"): provider}
    return [File(("opencode.jsonc", "opencode.json"), entries)]


def _launch_opencode(target: Target, _: Path) -> Launch:
    settings = json.dumps(nested(_opencode(target)[0].entries))
    return Launch(environment={"OPENCODE_CONFIG_CONTENT": settings})


def _pi_provider(target: Target, agent: str, **model: Any) -> dict[str, Any]:
    """Pi's form of a provider, which Oh My Pi and OpenClaw share."""
    limits = {"contextWindow": target.context, "maxTokens": target.output}
    model |= {"input": target.modalities} if target.images else {}
    return {
        "baseUrl": target.v1,
        "api": "openai-completions",
        "apiKey": target.key,
        "headers": {"X-Mag-Agent": agent},
        "models": [
            {"id": target.model, "name": target.model, "reasoning": True, **limits, **model}
        ],
    }


def _pi(target: Target) -> list[File]:
    provider = _pi_provider(target, "pi") | {"compat": {"sendSessionAffinityHeaders": True}}
    return [
        File(("models.json",), {("providers", "mag"): provider}),
        File(("settings.json",), {("defaultProvider",): "mag", ("defaultModel",): target.model}),
    ]


def _oh_my_pi(target: Target) -> list[File]:
    provider = _pi_provider(target, "oh-my-pi") | {"compat": {"supportsPromptCacheKey": True}}
    return [
        File(("models.yml", "models.yaml", "models.yml"), {("providers", "mag"): provider}),
        File(
            ("config.yml", "config.yaml", "config.yml"),
            {("modelRoles", "default"): f"mag/{target.model}"},
        ),
    ]


def _cline(target: Target) -> list[File]:
    kind = "openai-compatible"
    settings = {
        "provider": kind,
        "apiKey": target.key,
        "model": target.model,
        "baseUrl": target.v1,
        "contextWindow": target.context,
        "headers": {"X-Mag-Agent": "cline"},
    }
    now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.000Z")
    provider = {"updatedAt": now, "tokenSource": "manual", "settings": settings}
    entries = {("lastUsedProvider",): kind, ("providers", kind): provider}
    return [File(("settings/providers.json",), entries, defaults={("version",): 1})]


def _hermes(target: Target) -> list[File]:
    model = {
        "provider": "custom",
        "default": target.model,
        "base_url": target.v1,
        "api_key": target.key,
        "context_length": target.context,
        "max_tokens": target.output,
        **({"supports_vision": True} if target.images else {}),
    }
    entries: dict[tuple[str, ...], Any] = {("model", key): value for key, value in model.items()}
    entries["model", "default_headers", "X-Mag-Agent"] = "hermes"
    return [File(("config.yaml",), entries)]


def _openclaw(target: Target) -> list[File]:
    provider = _pi_provider(target, "openclaw", compat={"supportsPromptCacheKey": True})
    entries = {
        ("agents", "defaults", "model", "primary"): f"mag/{target.model}",
        ("models", "providers", "mag"): provider,
    }
    return [File(("openclaw.json",), entries)]


_NPM = "npm install -g "
AGENTS = (
    Agent(
        "claude-code",
        "claude",
        _NPM + "@anthropic-ai/claude-code",
        ".claude",
        "CLAUDE_CONFIG_DIR",
        _claude,
        _launch_claude,
        least_context=32768,
    ),
    Agent("codex", "codex", _NPM + "@openai/codex", ".codex", "CODEX_HOME", _codex, _launch_codex),
    Agent(
        "opencode",
        "opencode",
        _NPM + "opencode-ai",
        ".config/opencode",
        "XDG_CONFIG_HOME",
        _opencode,
        _launch_opencode,
        within="opencode",
    ),
    Agent(
        "pi",
        "pi",
        _NPM + "@mariozechner/pi-coding-agent",
        ".pi/agent",
        "PI_CODING_AGENT_DIR",
        _pi,
        least_context=4096,
    ),
    Agent(
        "oh-my-pi",
        "omp",
        "bun install -g @oh-my-pi/pi-coding-agent",
        ".omp/agent",
        "PI_CODING_AGENT_DIR",
        _oh_my_pi,
        least_context=32768,
    ),
    Agent("cline", "cline", _NPM + "cline", ".cline/data", "CLINE_DATA_DIR", _cline),
    Agent(
        "hermes",
        "hermes",
        "pipx install hermes-agent",
        ".hermes",
        "HERMES_HOME",
        _hermes,
        least_context=64000,
        in_app_data="hermes",
    ),
    Agent(
        "openclaw",
        "openclaw",
        _NPM + "openclaw",
        ".openclaw",
        "OPENCLAW_STATE_DIR",
        _openclaw,
        least_context=32768,
    ),
)


def find(name: str) -> Agent:
    """By its name or its command."""
    wanted = name.lower().replace(" ", "-").replace("_", "-")
    for agent in AGENTS:
        if wanted in (agent.name, agent.command):
            return agent
    raise MagError(f"unknown agent {name!r}: choose from {', '.join(a.name for a in AGENTS)}")
