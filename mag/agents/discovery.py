"""Asks a running server what it serves."""

from urllib.parse import urlsplit

import httpx

from mag.agents.description import Target
from mag.errors import MagError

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
    """The server's default model, unless `model` names another."""
    headers = {"Authorization": f"Bearer {api_key}"} if api_key else None
    try:
        # mag's servers are on this machine or its network, where a proxy cannot reach.
        answer = httpx.get(
            f"{url}/v1/models", headers=headers, timeout=_TIMEOUT_SECONDS, trust_env=False
        )
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise MagError(f"no server answers at {url}: {error}") from None
    if answer.status_code == httpx.codes.UNAUTHORIZED:
        raise MagError(f"the server at {url} wants its key: give --api-key or MAG_API_KEY")
    try:
        if answer.status_code == httpx.codes.FORBIDDEN:
            raise MagError(f"the server at {url} refuses: {answer.json()['error']['message']}")
        contexts = {str(m["id"]): int(m["context_length"]) for m in answer.json()["data"]}
    except (ValueError, KeyError, TypeError):
        raise MagError(f"the program at {url} is not mag") from None
    if not contexts:
        raise MagError(f"the server at {url} has no model yet: load one there first")
    if model is not None and model not in contexts:
        raise MagError(
            f"the server at {url} does not serve {model!r}: it has {', '.join(contexts)}"
        )
    model = model or next(iter(contexts))
    return Target(url, model, contexts[model], api_key)
