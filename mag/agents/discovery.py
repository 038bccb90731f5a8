"""Asks a running server what it serves."""

from typing import Any
from urllib.parse import quote, urlsplit

import httpx

from mag.agents.description import Target
from mag.errors import MagError, cause_of
from mag.http_client import client_options, key_refused

_TIMEOUT_SECONDS = 10


def base_url(url: str) -> str:
    """As people paste it: with or without the scheme, or `/v1`."""
    url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
    try:
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return url
    except ValueError:
        pass
    raise MagError(f"--url needs an address such as http://box:10100, not {url!r}")


def ask_server(url: str, api_key: str | None, model: str | None) -> Target:
    """The server's default model, unless `model` names another, in any way that it knows."""
    route = (
        "/v1/models" if model is None else f"/v1/models/{quote(model, safe='', errors='replace')}"
    )
    try:
        with httpx.Client(timeout=_TIMEOUT_SECONDS, **client_options(url, api_key)) as http:
            answer = http.get(route)
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise MagError(f"no server answers at {url}: {cause_of(error)}") from None
    if answer.status_code == httpx.codes.UNAUTHORIZED:
        raise key_refused(url, api_key)
    try:
        body = answer.json()
        if answer.is_error:
            raise MagError(f"the server at {url} refuses: {body['error']['message']}")
        models = body["data"] if model is None else [body]
        targets = [
            Target(url, str(m["id"]), int(m["context_length"]), api_key, _reads_images(m))
            for m in models
        ]
    except (ValueError, KeyError, TypeError, AttributeError):
        raise MagError(f"the program at {url} is not mag") from None
    if not targets:
        raise MagError(f"the server at {url} has no model yet: load one there first")
    return targets[0]


def _reads_images(model: dict[str, Any]) -> bool:
    return "image" in model.get("architecture", {}).get("input_modalities", ())
