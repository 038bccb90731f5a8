"""One model's way of chatting: conversations to prompts, and replies back."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, chain, takewhile
from typing import Any

from mag.chat.calls import HARMONY
from mag.chat.conversation import Conversation, Message, Tool
from mag.chat.encoding.overflow import refuse_unrendered
from mag.chat.encoding.tokens import Encoder
from mag.chat.harmony.format import HarmonyFormat
from mag.chat.images.layout import ImageLayout
from mag.chat.images.reader import ImageReader
from mag.chat.parser import ReplyParser
from mag.chat.reply_format import ReplyFormat
from mag.chat.templates.history import template_inputs
from mag.chat.templates.template import Segment, Template
from mag.chat.templates.traits import EFFORTS, find_traits
from mag.engine import InvalidRequestError
from mag.engine.request import Constraint, MessageDigest, PromptImages, PromptOutline
from mag.engine.status.preview import Markers
from mag.formats.tokenizer import Tokenizer
from mag.models.vision import VisionEncoder

_CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_RESERVED = ("messages", "tools", "add_generation_prompt", "bos_token", "eos_token")


@dataclass(frozen=True)
class RenderedPrompt:
    """A conversation as tokens, with the places where a later prompt may branch off."""

    tokens: list[int]
    message_starts: tuple[int, ...] = ()
    resume_points: tuple[int, ...] = ()
    thinking: bool = False  # it ends inside an open thinking block
    key: bytes = b""  # names all of it but `last_segment`
    last_segment: Sequence[int] = ()
    images: PromptImages | None = None
    outline: PromptOutline | None = None


class ChatFormat:
    """One model's way of rendering prompts and parsing replies.

    Keep one for each model, since it remembers tokens. Any thread may use it.
    """

    def __init__(
        self, tokenizer: Tokenizer, vision: Callable[[], VisionEncoder] | None = None
    ) -> None:
        source = tokenizer.chat_template
        if not source and "<|im_start|>" not in tokenizer.special:
            raise InvalidRequestError("this model has no chat template: use /v1/completions")
        self.tokenizer = tokenizer
        self.template = Template(source or _CHATML, tokenizer)
        self.traits = find_traits(self.template, tokenizer)
        self.encoder = Encoder(tokenizer)
        self.images = ImageReader(vision)
        kind = HarmonyFormat if self.traits.syntax is HARMONY else ReplyFormat
        self._replies = kind(tokenizer, self.template, self.traits)
        self.grammars = self._replies.grammars

    def prompt(self, conversation: Conversation, limit: int | None = None) -> RenderedPrompt:
        """Raises `PromptTooLongError` early for a prompt that is far over `limit` tokens."""
        if limit is not None:
            refuse_unrendered(conversation, limit, self.tokenizer)
        conversation, seen = self.images.read(conversation)
        layout = ImageLayout(seen, self.template, self.traits.image_roles)
        text, opened = self._replies.open(self._render(conversation, layout), conversation)
        segments = self.template.segments(text)
        bos = self.tokenizer.bos_id
        if self.tokenizer.add_bos and bos is not None and segments[:1] != [bos]:
            segments.insert(0, bos)
        segments = layout.expanded(segments)
        if limit is not None:
            self.encoder.refuse_far_too_long(segments, limit)
        pieces, key = self.encoder.encode(segments)
        offsets = list(accumulate(map(len, pieces), initial=0))
        turns = [i for i, segment in enumerate(segments) if segment == self.traits.turn_token]
        points = {offsets[i] for i in self._branches(conversation, segments, turns)} - {0}
        if images := layout.placed(offsets):  # for another question about the same image
            points.add(images.images[-1].end)
        return RenderedPrompt(
            tokens=list(chain.from_iterable(pieces)),
            message_starts=tuple(offsets[i] for i in turns),
            resume_points=tuple(sorted(points)),
            thinking=opened,
            key=key,
            last_segment=pieces[-1] if pieces else (),
            images=images,
            outline=self._outline(conversation, segments, turns, offsets),
        )

    def parser(
        self, conversation: Conversation, prompt: RenderedPrompt, stops: Sequence[str] = ()
    ) -> ReplyParser:
        stops = () if conversation.tool_choice == "required" else stops  # it has no text
        return self._replies.parser(conversation, prompt.thinking, stops)

    def markers(self, conversation: Conversation, prompt: RenderedPrompt) -> Markers:
        """Where the reply turns between thinking, speech and calls, for the workbench's labels."""
        return self._replies.markers(conversation, prompt.thinking)

    def constraint(self, conversation: Conversation, prompt: RenderedPrompt) -> Constraint | None:
        """`None` where the whole reply is free."""
        declared = {tool.name for tool in conversation.tools}
        for name in conversation.allowed_tools or ():
            if name not in declared:
                raise InvalidRequestError(f"tool_choice names {name!r}, which is not in tools")
        if conversation.tool_choice == "required" and not conversation.callable_tools:
            raise InvalidRequestError("tool_choice requires a call, but there are no tools")
        switchless = "enable_thinking" not in self.template.source
        rationed = self.traits.thinking is not None and (
            conversation.thinking_budget is not None
            or (conversation.thinking is False and switchless)
        )
        if not (conversation.tools or conversation.answer_format is not None or rationed):
            return None
        return self._replies.constraint(conversation, prompt.thinking)

    def remember(self, prompt: RenderedPrompt, reply: Sequence[int]) -> None:
        """When this reply comes back in a later prompt, it will have these very tokens."""
        if reply and reply[-1] in self.tokenizer.stop_ids:
            reply = reply[:-1]
        if reply:
            self.encoder.replies.add(prompt.key, [*prompt.last_segment, *reply])

    def next_opening(self, conversation: Conversation, reply: Message) -> RenderedPrompt:
        """What the next prompt will begin with, whatever the user or the tools then say."""
        answers: list[RenderedPrompt] = []
        for filler in ("a", "b"):
            results = [Message("tool", filler, call_id=call.id) for call in reply.calls]
            messages = (*conversation.messages, reply, *(results or [Message("user", filler)]))
            answers.append(self.prompt(replace(conversation, messages=messages, reply_start="")))
        first, second = answers
        shared = common_length(first.tokens, second.tokens)
        # The token before the filler may merge with the real text, so end at a special one.
        special = set(self.tokenizer.special.values())
        end = next((i for i in range(shared - 1, 0, -1) if first.tokens[i] in special), 0)
        starts = tuple(start for start in first.message_starts if start <= end)
        if self.traits.user_header and starts and shared - starts[-1] <= 32:
            end = starts[-1]  # without a user's header, that would be where the reply starts
        starts = starts[:-1] if end in starts else starts
        return RenderedPrompt(first.tokens[:end], starts, images=first.images)

    def _render(self, conversation: Conversation, layout: ImageLayout) -> str:
        variables: dict[str, Any] = self.template.foreign(conversation.variables)
        for name in (*_RESERVED, "self"):
            variables.pop(name, None)
        if conversation.reply_start:
            variables["enable_thinking"] = False
        elif conversation.thinking is not None:
            variables["enable_thinking"] = conversation.thinking
        if conversation.effort in EFFORTS and self.traits.efforts:
            wanted = EFFORTS.index(conversation.effort)
            variables["reasoning_effort"] = min(
                reversed(self.traits.efforts), key=lambda one: abs(EFFORTS.index(one) - wanted)
            )
        conversation = replace(conversation, tools=self._shown_tools(conversation))
        inputs = template_inputs(conversation, self.template, self.traits)
        inputs["messages"] = layout.in_messages(inputs["messages"])
        return self.template.render(**variables, **inputs, add_generation_prompt=True)

    def _shown_tools(self, conversation: Conversation) -> tuple[Tool, ...]:
        """None where calls are not wanted and cannot be barred: they would come as text."""
        shown = conversation.callable_tools or self._replies.can_bar_calls
        return conversation.tools if shown else ()

    def _outline(
        self,
        conversation: Conversation,
        segments: list[Segment],
        turns: list[int],
        offsets: list[int],
    ) -> PromptOutline:
        traits, messages = self.traits, conversation.messages
        system = tuple(m.text for m in takewhile(lambda m: m.role == "system", messages))
        tools = self._shown_tools(conversation)
        questions = replies = list[int]()
        if traits.user_header and traits.reply_header:
            questions = _with_header(segments, turns, traits.user_header)
            replies = _with_header(segments, turns, traits.reply_header)
        return PromptOutline(
            hash(system) if system else None,
            hash(tuple((tool.name, tool.description, repr(tool.parameters)) for tool in tools)),
            tuple(MessageDigest(m.role, hash(m.text)) for m in messages[len(system) :]),
            offsets[questions[0]] if questions else None,
            frozenset(offsets[i] for i in replies),
        )

    def _branches(
        self, conversation: Conversation, segments: list[Segment], turns: list[int]
    ) -> list[int]:
        """The turns, as indexes into `segments`, at which a later prompt may differ."""
        with_header = partial(_with_header, segments, turns)
        # After system text and tools, for sibling agents; and before the reply, which the
        # template may write differently next time.
        branches = with_header(self.traits.user_header)[:1] + turns[-1:]
        messages = conversation.messages
        if messages and messages[-1].role != "tool":
            branches += turns[-2:-1]  # some agents end each request with a note that they then move
        if self.traits.thinking:  # a tool loop loses its reasoning at the user's next message
            users, replies = map(with_header, (self.traits.user_header, self.traits.reply_header))
            branches += self._replies.loop_start(conversation, users, replies)
        return branches


def _with_header(segments: list[Segment], turns: list[int], header: str) -> list[int]:
    following = ((i, segments[i + 1]) for i in turns if i + 1 < len(segments))
    return [i for i, text in following if isinstance(text, str) and text.startswith(header)]


def common_length(first: Sequence[int], second: Sequence[int]) -> int:
    length, step = 0, 1 << 12
    while step:
        part = first[length : length + step]
        if len(part) == step and part == second[length : length + step]:
            length += step
        else:
            step //= 2
    return length


def user_prompt(tokenizer: Tokenizer, text: str) -> list[int]:
    """The prompt for a reply to one message from the user."""
    return ChatFormat(tokenizer).prompt(Conversation((Message("user", text),))).tokens
