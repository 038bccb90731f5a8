"""Names a request's agent and conversation."""

import hashlib
import re
from collections.abc import Mapping, Sequence

from mag.chat import Conversation

_ID_HEADERS = (
    "x-mag-session",
    "x-claude-code-session-id",
    "session-id",
    "x-session-id",
    "x-session-affinity",
    "session_id",
)
_PRODUCTS = {"claude-cli": "claude-code", "omp": "oh-my-pi"}
_OPENING_TOKENS = 256


def agent_name(headers: Mapping[str, str]) -> str:
    if name := headers.get("x-mag-agent"):
        return _label(name)
    product = re.split(r"[/ ]", headers.get("user-agent", "").lower())[0]
    return "codex" if product.startswith("codex") else _label(_PRODUCTS.get(product, product))


def session_header(headers: Mapping[str, str]) -> str:
    """Empty if the client sends none."""
    return next((headers[key] for key in _ID_HEADERS if headers.get(key)), "")


def session_name(
    headers: Mapping[str, str], stated: str, source: Conversation | Sequence[int]
) -> str:
    """The client's own id if it gives one, or else a digest of how the conversation opens."""
    if name := session_header(headers) or stated:
        return _label(name)
    if isinstance(source, Conversation):
        roles = [message.role for message in source.messages]
        length = roles.index("user") + 1 if "user" in roles else 1
        opening = ascii([message.text for message in source.messages[:length]])
    else:
        opening = ascii(source[:_OPENING_TOKENS])
    return hashlib.blake2b(opening.encode(), digest_size=4).hexdigest()


def _label(text: str) -> str:
    return "".join(character for character in text[:80] if character.isprintable())
