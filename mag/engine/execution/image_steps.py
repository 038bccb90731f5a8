"""The prefill steps that hold image tokens: which chunks take one, and its size."""

from __future__ import annotations

from mag.engine.cache.budget import MemoryBudget
from mag.engine.execution.batch import Chunks
from mag.engine.scheduling.sequence import Sequence
from mag.kernels.ir.graph import Shape
from mag.kernels.runtime.background import BackgroundBuilds
from mag.kernels.runtime.executor import Executor


class ImageSteps:
    """Builds each size when it is first wanted. Such a step is one sequence's alone."""

    def __init__(self, executor: Executor, budget: MemoryBudget) -> None:
        self._executor, self._budget, self._builds = executor, budget, BackgroundBuilds(executor)
        self._passed_over = False

    def parted(self, chunks: Chunks) -> tuple[Chunks, tuple[Sequence, int] | None]:
        """Those of text, each up to its next image, and a chunk of an image whose turn it is.

        That is the first chunk, or a later one at every second time that there is one.
        """
        cut = [
            (seq, *(seq.images.chunk(seq.num_scheduled, n) if seq.images else (n, False)))
            for seq, n in chunks
        ]
        texts = [(seq, count) for seq, count, of_image in cut if not of_image]
        if not (images := [(seq, count) for seq, count, of_image in cut if of_image]):
            return texts, None
        self._passed_over = not (cut[0][2] or self._passed_over)
        return texts, None if self._passed_over else images[0]

    def shape_for(self, seq: Sequence, count: int) -> Shape | None:
        """None while it compiles. It raises `MagError` if the step cannot be built."""
        assert seq.images
        shape = self._executor.shapes.with_images(count, seq.images.encoder.mode)
        if self._executor.built(shape):
            return shape
        if self._builds.pending(shape):
            self._builds.advance(shape)
        else:  # it has failed before, perhaps for want of memory
            self._executor.build(shape)
        self._budget.make_room()
        return shape if self._executor.built(shape) else None
