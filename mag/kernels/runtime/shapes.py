"""Which size of step serves a batch. Only these sizes are ever built."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from mag.kernels.ir.control import FIRST_SLOTS, PAGE_TOKENS, VERIFY_ROWS
from mag.kernels.ir.graph import Draft, Shape
from mag.kernels.ir.mixed import MixedShape
from mag.kernels.ir.ops.base import ImageMode


@dataclass(frozen=True)
class StepShapes:
    """The buckets that a batch is padded up to. Each list ascends."""

    session_buckets: tuple[int, ...]  # sessions in a step
    token_buckets: tuple[int, ...]  # tokens of a session in a prefill step
    verify_buckets: tuple[int, ...]  # tokens of a session in a verify step
    least_mixed: int = 1  # decoding sessions that a mixed step has room for

    def within(self, slots: int, context: int) -> StepShapes:
        """Without the sizes that so many sessions of such a length never need."""
        sessions, tokens = _up_to(self.session_buckets, slots), _up_to(self.token_buckets, context)
        return replace(self, session_buckets=sessions, token_buckets=tokens)

    def packing(self, context: int) -> StepShapes:
        """For packed inputs: one row, in every size, and in larger ones until an input fits."""
        sizes = list(self.token_buckets)
        while sizes[-1] < context:
            sizes.append(2 * sizes[-1])
        return replace(self, session_buckets=(1,), token_buckets=tuple(sizes))

    @property
    def plain(self) -> list[Shape]:
        """What a load builds: one-session prefill steps, and decode steps up to `FIRST_SLOTS`."""
        decode = [Shape(sessions, 1) for sessions in _up_to(self.session_buckets, FIRST_SLOTS)]
        return decode + [Shape(1, tokens) for tokens in self.token_buckets]

    def holding(self, sessions: int, tokens: int, every_token: bool = False) -> Shape:
        """The smallest decode or prefill step that holds so many."""
        return Shape(
            next(n for n in self.session_buckets if n >= sessions),
            next(n for n in (1, *self.token_buckets) if n >= tokens),
            every_token,
        )

    def with_images(self, tokens: int, mode: ImageMode) -> Shape:
        """An image that must be read whole may be longer than any bucket."""
        longer = -(-tokens // PAGE_TOKENS) * PAGE_TOKENS
        return Shape(1, next((n for n in self.token_buckets if n >= tokens), longer), images=mode)

    def verifying(self, sessions: int, tokens: int) -> Shape | None:
        """The verify step that holds so many, if there is one."""
        size = next((n for n in self.verify_buckets if n >= tokens), None)
        shape = size and Shape(self.holding(sessions, 1).sessions, size, True, True)
        return shape if shape and shape.rows <= VERIFY_ROWS else None

    def mixing(self, sessions: int, tokens: int, verify: Shape | None = None) -> MixedShape | None:
        """The step for chunks of so many tokens beside decoding sessions, if there is one."""
        padded = min(max(sessions, self.least_mixed), self.session_buckets[-1])
        decode = verify or self.holding(padded, 1, every_token=True)
        rows = max(tokens + sessions * decode.tokens, decode.rows + 1)
        size = next((n for n in self.token_buckets if n >= rows), None)
        return MixedShape(size, decode) if size else None

    def mixed(self, sessions: int) -> list[MixedShape]:
        """Each size of mixed step for so many decoding sessions."""
        shapes = (self.mixing(sessions, size - sessions) for size in self.token_buckets)
        return list(dict.fromkeys(filter(None, shapes)))

    def drafting(self, sessions: int, draft: Draft) -> Shape:
        """The step in which a learned drafter guesses for so many."""
        tokens = 1 << (len(draft.tokens) - 1).bit_length()
        return Shape(self.holding(sessions, 1).sessions, tokens, verify=True)


def _up_to(sizes: Sequence[int], most: int) -> tuple[int, ...]:
    """Those below `most`, and the first that covers it."""
    return tuple(sizes[: sum(size < most for size in sizes) + 1])
