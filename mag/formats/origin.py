"""Where files of either format keep a matrix's numbers. That is how a LoRA adapter finds it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal, Self

import numpy as np
import numpy.typing as npt

Format = Literal["gguf", "hf"]
Order = npt.NDArray[np.integer]


@dataclass(frozen=True, eq=False)
class Source:
    """A matrix as `stored[rows][:, columns]`. `None` takes all of them, in order."""

    names: tuple[str, ...]  # that the stored one may have, from its layer on and without `.weight`
    shape: tuple[int, ...]  # of the stored one
    rows: Order | None = None
    columns: Order | None = None

    def take(self, rows: Order | None, columns: Order | None = None) -> Self:
        return replace(self, rows=_of(self.rows, rows), columns=_of(self.columns, columns))


def _of(first: Order | None, second: Order | None) -> Order | None:
    return first if second is None else second if first is None else first[second]


Origin = dict[Format, Source]
