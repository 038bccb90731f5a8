"""Puts each tool result in the place of its call.

Clients name a result's call by id, and may send results in any order. Templates print no ids, so
a model takes the first result for the first call's.
"""

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import replace

from mag.chat.conversation import Message, ToolCall

NO_RESULT = "[this call has no result]"
_QUOTED = 200  # characters of a call's arguments


def paired(messages: Sequence[Message]) -> Iterator[Message]:
    """Results move only within their round, so a longer history begins as the shorter one did."""
    earlier: dict[str, ToolCall] = {}
    for replies, rest in _rounds(messages):
        calls = [call for reply in replies for call in reply.calls]
        results = [message for message in rest if message.role == "tool"]
        owners = _owners(calls, results, earlier)
        texts: defaultdict[int, list[str]] = defaultdict(list)
        for number, place in owners.items():
            texts[place].append(results[number].text)
        place = 0
        for reply in replies:
            yield (reply := _with_distinct_ids(reply))
            for call in reply.calls if results else ():
                yield Message("tool", "\n\n".join(texts[place] or [NO_RESULT]), call_id=call.id)
                place += 1
        number, in_loop = -1, bool(results and replies and replies[-1].calls)
        for message in rest:
            number += message.role == "tool"
            if message.role != "tool":
                in_loop = False
                yield message
            elif number not in owners:
                # As a user's message it would end the tool loop, and drop the loop's reasoning.
                text = _labelled(message.text, earlier.get(message.call_id), in_loop)
                yield Message("tool" if in_loop else "user", text)
        earlier.update((call.id, call) for call in calls if call.id)


def _rounds(messages: Sequence[Message]) -> Iterator[tuple[list[Message], list[Message]]]:
    """The assistant's messages in a row, and all that follows up to its next."""
    replies: list[Message] = []
    rest: list[Message] = []
    for message in messages:
        if message.role == "assistant" and rest:
            yield replies, rest
            replies, rest = [], []
        (replies if message.role == "assistant" else rest).append(message)
    yield replies, rest


def _owners(
    calls: list[ToolCall], results: list[Message], earlier: dict[str, ToolCall]
) -> dict[int, int]:
    """For each result that answers one of `calls`, the index of that call."""
    owners: dict[int, int] = {}
    # Before calls had ids, a result gave the name of its function.
    for keys in ([call.id for call in calls], [call.name for call in calls]):
        taken = set(owners.values())
        waiting: defaultdict[str, deque[int]] = defaultdict(deque)
        for place, key in enumerate(keys):
            if key and place not in taken:
                waiting[key].append(place)
        for number, result in enumerate(results):
            if number not in owners and (places := waiting.get(result.call_id)):
                # Calls that share an id are answered in turn, and the last takes what is over.
                owners[number] = places.popleft() if len(places) > 1 else places[0]
    taken = set(owners.values())
    free = [place for place in range(len(calls)) if place not in taken]
    left = [n for n, one in enumerate(results) if n not in owners and one.call_id not in earlier]
    # Order decides only where ids say nothing: one side has none, or the client made up its own.
    if any(calls[place].id for place in free) and (owners or len(left) != len(free)):
        left = [number for number in left if not results[number].call_id]
    return owners | dict(zip(left, free, strict=False))


def _with_distinct_ids(reply: Message) -> Message:
    """Some templates look up a result's function by id."""
    ids = {call.id for call in reply.calls}
    if len(ids) == len(reply.calls) and "" not in ids:
        return reply
    calls = tuple(replace(call, id=f"call{n:05}") for n, call in enumerate(reply.calls))
    return replace(reply, calls=calls)


def _labelled(text: str, call: ToolCall | None, among_results: bool) -> str:
    if call:
        return f"Result of the earlier call {call.name}({call.arguments[:_QUOTED]}):\n{text}"
    return f"Result of another call:\n{text}" if among_results else f"Tool result:\n{text}"
