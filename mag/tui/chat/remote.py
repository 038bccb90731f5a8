"""A chat's requests to a server. They use the routes that any agent does, so any key will do."""

import json
import secrets
from typing import Any
from urllib.parse import quote

import httpx

from mag.errors import MagError
from mag.http_client import client_options, key_refused
from mag.tui.chat.conversation import Chat, ChatTurn

AGENT = "chat"

_ANSWER_SECONDS = 10.0  # for all but a reply, which may wait for a load or a queue


class NotServedError(MagError):
    """The server has no such model, or is still downloading it."""


class RemoteModel:
    """Answers a chat's turns through Chat Completions."""

    def __init__(self, url: str, api_key: str | None) -> None:
        self._url, self._api_key = url.removesuffix("/v1"), api_key
        self._options = client_options(self._url, api_key)
        self._options["headers"] |= {"x-mag-agent": AGENT, "x-mag-session": secrets.token_hex(4)}

    async def find(self, name: str | None) -> tuple[str, int]:
        """The id and the context of a chat model. `None` is the default."""
        route = "/v1/models" if name is None else f"/v1/models/{quote(name, safe='')}"
        try:
            async with self._connection() as http:
                response = await http.get(route)
            if response.status_code in (httpx.codes.NOT_FOUND, httpx.codes.SERVICE_UNAVAILABLE):
                raise NotServedError(_message(response.json()))
            if response.status_code == httpx.codes.UNAUTHORIZED:
                raise key_refused(self._url, self._api_key)
            if not response.is_success:
                raise MagError(_message(response.json()))
            for model in response.json()["data"] if name is None else [response.json()]:
                if model.get("task", "generate") == "generate":
                    return str(model["id"]), int(model["context_length"])
        except httpx.HTTPError:
            raise MagError(f"no server answers at {self._url}") from None
        except (ValueError, KeyError, TypeError, AttributeError):
            raise MagError(f"the program at {self._url} is not mag") from None
        raise MagError(f"{name} is no chat model" if name else f"{self._url} has no chat model")

    async def answer(self, chat: Chat, turn: ChatTurn) -> None:
        """Fill in `turn`, also with a failure. Cancelling this ends the request on the server."""
        body = {"model": chat.model, "messages": chat.messages(turn), **chat.fields}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        options: dict[str, Any] = {
            "content": json.dumps(body),  # in ASCII, so that a lone surrogate cannot fail
            "headers": {"content-type": "application/json"},
            "timeout": httpx.Timeout(None, connect=_ANSWER_SECONDS),
        }
        try:
            async with (
                self._connection() as http,
                http.stream("POST", "/v1/chat/completions", **options) as response,
            ):
                if not response.is_success:
                    _take(chat, turn, json.loads(await response.aread()))
                    return
                async for line in response.aiter_lines():
                    if line.startswith("data: {"):
                        _take(chat, turn, json.loads(line.removeprefix("data: ")))
        except httpx.HTTPError:
            turn.fail(f"The connection to {self._url} was lost.")
        except (ValueError, KeyError, TypeError, AttributeError):
            turn.fail(f"{self._url} does not answer as mag does.")
        else:
            if turn.ending is None:
                turn.fail("The server ended the reply early.")

    def _connection(self) -> httpx.AsyncClient:
        return httpx.AsyncClient(timeout=_ANSWER_SECONDS, **self._options)


def _take(chat: Chat, turn: ChatTurn, chunk: Any) -> None:
    if "choices" not in chunk:
        too_long = chunk["error"].get("code") == "context_length_exceeded"
        turn.fail(chat.overflow() if too_long else _message(chunk))
        return
    for choice in chunk["choices"]:
        delta = choice["delta"]
        turn.add(delta.get("reasoning_content") or "", delta.get("content") or "")
        if reason := choice.get("finish_reason"):
            turn.ending = "length" if reason == "length" else "stop"
    if usage := chunk.get("usage"):
        turn.prompt_tokens, turn.output_tokens = usage["prompt_tokens"], usage["completion_tokens"]


def _message(body: Any) -> str:
    return str(body["error"]["message"])
