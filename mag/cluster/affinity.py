"""Names a request's conversation, by which Ray's consistent-hash router picks its replica."""

import contextlib
from collections.abc import Mapping

from mag.chat.infill import Gap
from mag.errors import MagError
from mag.server.access.callers import Caller
from mag.server.api.chat_completions import ChatCompletions
from mag.server.api.completions import Completions
from mag.server.api.dialect import Ask, Dialect
from mag.server.api.infill import Infill
from mag.server.api.messages import Messages
from mag.server.api.ollama import OllamaChat, OllamaGenerate
from mag.server.body import parse_object
from mag.server.errors import Json
from mag.server.sessions import agent_name, session_header, session_name

DIALECTS: Mapping[str, type[Dialect]] = {  # by path; `Responses` is read with its stored history
    "/v1/chat/completions": ChatCompletions,
    "/v1/completions": Completions,
    "/v1/messages": Messages,
    "/v1/messages/count_tokens": Messages,
    "/api/chat": OllamaChat,
    "/api/generate": OllamaGenerate,
    "/infill": Infill,
}


def conversation_in(path: str, content: bytes, headers: Mapping[str, str], caller: Caller) -> str:
    """Empty if any replica will do. It may parse the body, so keep it off the event loop."""
    if kind := DIALECTS.get(path):
        if stated := session_header(headers):
            return f"{caller.person.id}/{stated}"
        with contextlib.suppress(MagError):  # the replica will say what is wrong
            return conversation_of(kind(_opening(parse_object(content))).ask, headers, caller)
    return ""


def conversation_of(ask: Ask, headers: Mapping[str, str], caller: Caller) -> str:
    source = ask.sources[0]
    if isinstance(source, Gap):  # its text changes with each keystroke, so an editor stays put
        source = agent_name(headers)
    opening = ask.context or (list(map(ord, source[:4096])) if isinstance(source, str) else source)
    name = session_header(headers) or session_name(headers, ask.session, opening)
    return f"{caller.person.id}/{name}"


def _opening(body: Json) -> Json:
    """Without the tools and the later turns, which take time to read and play no part."""
    body = {key: value for key, value in body.items() if key not in ("tools", "tool_choice")}
    if isinstance(messages := body.get("messages"), list):
        roles = [message.get("role") if isinstance(message, dict) else None for message in messages]
        with contextlib.suppress(ValueError):
            body["messages"] = messages[: roles.index("assistant", roles.index("user"))]
    return body
