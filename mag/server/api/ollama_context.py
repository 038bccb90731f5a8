"""Ollama's `context`: a conversation's earlier turns as tokens, which the client sends back.

The template renders the new turn after a stand-in for those turns, and the tokens then take the
stand-in's place. So the prompt is the one that the whole conversation would have had.
"""

from collections.abc import Sequence
from dataclasses import replace

from mag.chat import ChatFormat, Conversation, Message, RenderedPrompt
from mag.chat.conversation import IMAGE_MARK
from mag.chat.format import common_length

_QUESTION, _ANSWER = Message("user", "a"), Message("assistant", "b")


def prompt_after(
    context: Sequence[int], chat: ChatFormat, conversation: Conversation, limit: int
) -> RenderedPrompt:
    """`conversation` is the new turn, and has no images."""
    prompt = chat.prompt(_after_stand_in(conversation), limit)
    cut = _stand_in_length(chat, conversation, prompt)

    def moved(places: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(place - cut + len(context) for place in places if place >= cut)

    return replace(
        prompt,
        tokens=[*context, *prompt.tokens[cut:]],
        message_starts=moved(prompt.message_starts),
        resume_points=moved(prompt.resume_points),
        outline=None,  # it has the stand-in's messages
    )


def next_context(
    context: Sequence[int], chat: ChatFormat, conversation: Conversation, reply: Message
) -> list[int]:
    """With this turn and its reply. Tokens cannot hold an image, so it becomes a note."""
    messages = tuple(
        replace(message, text=IMAGE_MARK.sub("[image omitted]", message.text))
        for message in conversation.messages
    )
    conversation = replace(conversation, messages=messages, images={})
    if not context:
        return chat.next_opening(conversation, reply).tokens
    opening = chat.next_opening(_after_stand_in(conversation), reply)
    return [*context, *opening.tokens[_stand_in_length(chat, conversation, opening) :]]


def _after_stand_in(conversation: Conversation) -> Conversation:
    return replace(conversation, messages=(_QUESTION, _ANSWER, *conversation.messages))


def _stand_in_length(chat: ChatFormat, conversation: Conversation, prompt: RenderedPrompt) -> int:
    alone = chat.next_opening(replace(conversation, messages=(_QUESTION,)), _ANSWER)
    return common_length(alone.tokens, prompt.tokens)
