"""Refuses a prompt that is far over the context, before the work of counting it exactly."""

from collections.abc import Callable
from functools import partial

from mag.chat.bounds import too_many
from mag.chat.conversation import Conversation
from mag.engine import PromptTooLongError
from mag.formats.tokenizer import Tokenizer

_MANY = 2048  # messages, calls and tools
_SLICE = 1 << 16  # characters
_LONG_TOKEN = 6  # bytes; prose and code average three to four


def refuse_unrendered(conversation: Conversation, limit: int, tokenizer: Tokenizer) -> None:
    """Rendering very many messages, tools or values takes seconds, so count them first."""
    messages, tools = conversation.messages, conversation.callable_tools
    calls = [call for message in messages for call in message.calls]
    count = sum(bool(message.text) for message in messages) + len(calls) + len(tools)
    if count > limit:
        raise PromptTooLongError(count, limit)
    arguments = "".join(call.arguments for call in calls).encode(errors="replace")
    if too_many(arguments, 2 * limit, 2 * limit):
        raise PromptTooLongError(max(len(arguments) // 3, 2 * limit), limit)
    if count > _MANY:  # templates may trim any text, and cut thoughts out of a reply's
        texts = [message.text for message in messages if "</think>" not in message.text]
        texts += [f"{tool.name} {tool.description}" for tool in tools]
        joined = "\n".join(filter(None, map(str.strip, texts)))
        refuse_far_too_long([joined], limit, partial(tokenizer.encode, special=False))


def refuse_far_too_long(texts: list[str], limit: int, encode: Callable[[str], list[int]]) -> None:
    """Raise with an estimate, where an exact count of a hopeless prompt would take long."""
    total = sum(map(len, texts))
    if total <= _SLICE or sum(map(_bytes, texts)) <= _LONG_TOKEN * limit:
        return
    tokens = read = 0
    for text in texts:
        for start in range(0, len(text), _SLICE):
            part = text[start : start + _SLICE]
            tokens, read = tokens + len(encode(part)), read + len(part)
            if tokens > limit + read // 1024:  # a cut may add a token or two
                raise PromptTooLongError(tokens * total // read, limit)


def _bytes(text: str) -> int:
    return len(text if text.isascii() else text.encode(errors="replace"))
