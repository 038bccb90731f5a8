"""Streamed requests to any server that speaks OpenAI's Chat Completions and Completions."""

import contextlib
import functools
import ssl
import time
from collections.abc import AsyncIterator, Sequence
from typing import Any

import httpx
from pydantic import BaseModel, ValidationError

from mag.bench import describe
from mag.bench.client import AGENT, TimedReply
from mag.bench.results import RunSetup
from mag.bench.targets import Remote
from mag.bench.watch import Watch
from mag.chat import Message
from mag.engine import Snapshot
from mag.errors import MagError, cause_of, quoted
from mag.http_client import client_options

_ANSWER_SECONDS = 10.0  # for all but a reply, where a deep prefill may be silent for an hour
_ERROR_LENGTH = 300


class _Delta(BaseModel):
    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None


class _Choice(BaseModel):
    delta: _Delta = _Delta()
    text: str | None = None  # of a raw prompt's reply
    finish_reason: str | None = None


class _Details(BaseModel):
    cached_tokens: int | None = None


class _Usage(BaseModel):
    prompt_tokens: int
    completion_tokens: int
    prompt_tokens_details: _Details | None = None


class _Chunk(BaseModel):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None
    system_fingerprint: str | None = None


class _Model(BaseModel):
    id: str
    owned_by: str | None = None


class _Models(BaseModel):
    data: list[_Model] | None = None


class RemoteClient:
    """The `BenchClient` of a server."""

    def __init__(self, target: Remote, watch: Watch) -> None:
        self._target, self._watch = target, watch

    async def prepare(self) -> None:
        self._watch.stage(f"waiting for {self._target.model}")
        await self.chat([Message("user", "Count to ten.")], 8)

    async def count(self, messages: Sequence[Message]) -> int:
        return (await self.chat(messages, 1)).prompt_tokens

    async def chat(
        self, messages: Sequence[Message], tokens: int, session: str = "1", *, keep: bool = False
    ) -> TimedReply:
        body = {
            "messages": [{"role": message.role, "content": message.text} for message in messages],
            "temperature": 0,
            "chat_template_kwargs": {"enable_thinking": False},
        }
        return await self._timed("/v1/chat/completions", body, tokens, {"x-mag-session": session})

    async def complete(self, prompt: list[int], tokens: int) -> TimedReply:
        body = {"prompt": prompt, "temperature": 1, "ignore_eos": True}
        return await self._timed("/v1/completions", body, tokens, {})

    async def _timed(
        self, route: str, body: dict[str, Any], tokens: int, headers: dict[str, str]
    ) -> TimedReply:
        streamed = {"stream": True, "stream_options": {"include_usage": True}}
        async with _connection(self._target) as http:
            request = http.build_request(
                "POST",
                route,
                json={"model": self._target.model, "max_tokens": tokens} | streamed | body,
                headers={"x-mag-agent": AGENT} | headers,
                timeout=httpx.Timeout(None, connect=_ANSWER_SECONDS),
            )
            self._watch.requests += 1
            sent = time.perf_counter()
            async with contextlib.aclosing(await http.send(request, stream=True)) as response:
                await _check(response)
                return await self._read(response, sent)

    async def snapshot(self) -> Snapshot | None:
        async with _connection(self._target) as http:
            return await _snapshot(http, await _models(http))

    async def _read(self, response: httpx.Response, sent: float) -> TimedReply:
        text, usage, first, last, url = "", None, None, None, self._target.url
        async for line in response.aiter_lines():
            now, data = time.perf_counter(), line.removeprefix("data:").strip()
            if not line.startswith("data:") or data in ("", "[DONE]"):
                continue
            chunk = _Chunk.model_validate_json(data)
            if chunk.error:
                raise MagError(f"{url} failed in a reply: {_message(chunk.error)}")
            if chunk.system_fingerprint:
                self._watch.note(f"The server's fingerprint is {chunk.system_fingerprint[:80]}.")
            usage = chunk.usage or usage
            for choice in chunk.choices or ():
                delta = choice.delta
                text += delta.content or choice.text or ""
                if text or delta.reasoning_content or delta.reasoning:
                    first = first or now
                if choice.finish_reason:
                    last = now
        if last is None:
            raise MagError(f"{url} sent no whole streamed reply")
        if usage is None:
            raise MagError(f"{url} reports no token counts in a stream, so it cannot be measured")
        cached = (usage.prompt_tokens_details or _Details()).cached_tokens
        counts = usage.prompt_tokens, cached, usage.completion_tokens
        return TimedReply(text, *counts, sent, first or last, last)


async def identify(target: Remote) -> RunSetup:
    """Which model to ask for, and what the server tells of itself."""
    async with _connection(target) as http:
        models = await _models(http)
        snapshot = await _snapshot(http, models)
    names = [model.id for model in models]
    name = target.model or next(iter(names), None)
    if name is None:
        raise MagError(f"{target.url} serves no model")
    if name not in names:  # some servers would answer with another, and mislabel the figures
        listed = ", ".join(names)[:_ERROR_LENGTH]
        raise MagError(f"{target.url} does not serve {name}: it has {listed or 'no model'}")
    settings: dict[str, Any] = {"server": models[names.index(name)].owned_by}
    if snapshot and (status := snapshot.model(name)):
        settings |= {"weights": status.quant, "context": status.context, "kv": snapshot.kv}
        settings |= describe.limits(snapshot)
    return RunSetup(name, target.url, snapshot.device if snapshot else "", settings)


@functools.cache
def _trust() -> ssl.SSLContext:
    """Reading the certificates takes longer than a warm turn."""
    return ssl.create_default_context()


@contextlib.asynccontextmanager
async def _connection(target: Remote) -> AsyncIterator[httpx.AsyncClient]:
    options = client_options(target.root, target.api_key)
    try:
        async with httpx.AsyncClient(timeout=_ANSWER_SECONDS, verify=_trust(), **options) as http:
            yield http
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise MagError(f"no answer from {target.url}: {cause_of(error)}") from None
    except ValidationError:
        raise MagError(f"{target.url} does not answer as OpenAI's API does") from None


async def _models(http: httpx.AsyncClient) -> list[_Model]:
    response = await http.get("/v1/models")
    await _check(response)
    return _Models.model_validate_json(response.content).data or []


async def _snapshot(http: httpx.AsyncClient, models: Sequence[_Model]) -> Snapshot | None:
    if not any(model.owned_by == "mag" for model in models):
        return None
    response = await http.get("/mag/status")
    try:
        return Snapshot.from_json(response.json()) if response.is_success else None
    except ValueError:  # a proxy in front of it may pass on only `/v1`
        return None


async def _check(response: httpx.Response) -> None:
    if response.is_success:
        return
    await response.aread()
    try:
        cause = _message(response.json()["error"])
    except (ValueError, KeyError, TypeError):
        cause = response.reason_phrase
    fix = "; give its key with --api-key" if response.status_code == 401 else ""
    raise MagError(f"{response.url} answered {response.status_code}: {cause}{fix}")


def _message(error: object) -> str:
    said = error.get("message", error) if isinstance(error, dict) else error
    return " ".join((said if isinstance(said, str) else quoted(said)).split())[:_ERROR_LENGTH]
