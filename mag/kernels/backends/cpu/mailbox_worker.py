"""Starts and stops the threads of `c/mailbox.c`, which compute experts for a GPU."""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Callable, Sequence

import torch

from mag.errors import OutOfMemoryError
from mag.hardware import usable_threads
from mag.kernels.backends.cpu.build import INSTRUCTION_SETS, LAYOUTS, runnable
from mag.kernels.backends.cpu.builder import formula_record
from mag.kernels.backends.cpu.native import Native
from mag.kernels.backends.cpu.packing import codebook_of
from mag.kernels.backends.cpu.records import Record, array, record
from mag.kernels.ir import ops
from mag.kernels.ir.weights import Weight
from mag.kernels.memory.expert_worker import ExpertWorker, TiledLayer, TiledStack
from mag.kernels.planning.device import assisting_threads


class MailboxWorker(ExpertWorker):
    """Activations keep 16 bits, so `--activations` makes no difference here."""

    def __init__(self, instruction_set: str | None = None, threads: int | None = None) -> None:
        self._threads = threads or assisting_threads(usable_threads())
        isa = INSTRUCTION_SETS[instruction_set or runnable()[0]]
        self._library = library = Native(isa, self._threads).library
        address = ctypes.c_void_p
        library.mag_open_mailbox.argtypes = [address, ctypes.c_int64, address, ctypes.c_int]
        library.mag_open_mailbox.restype = address
        library.mag_expect.argtypes = [address, ctypes.c_uint32]
        library.mag_close_mailbox.argtypes = [address]
        self._box: int | None = None

    def suits(self, op: ops.Experts) -> bool:
        _, inner, width = op.up.shape
        return all(stack.layout.quantised for stack in op.stacks) and (inner | width) % 32 == 0

    def start(self, layers: Sequence[TiledLayer], mailbox: torch.Tensor) -> None:
        self.stop()
        cpu = torch.device("cpu")
        vectors = {
            weight: weight.read(0, weight.shape[0], cpu).dequantise().clone()
            for layer in layers
            for weight in layer.op.hidden.weights
        }
        table = array([_experts(layer, lambda w: vectors[w].data_ptr()) for layer in layers])
        box = self._library.mag_open_mailbox(table, len(layers), mailbox.data_ptr(), self._threads)
        if not box:
            raise OutOfMemoryError("the system refuses memory or a thread for the CPU's experts")
        kept = table, vectors, layers, mailbox
        self._box = box
        self._close = weakref.finalize(self, _close, self._library, box, kept)
        self._close.atexit = False  # another thread may be in the middle of a step

    def expect(self, ticket: int) -> None:
        if self._box:
            self._library.mag_expect(self._box, ticket)

    def stop(self) -> None:
        if self._box:
            self._box = None
            self._close()


def _close(library: ctypes.CDLL, box: int, kept: object) -> None:
    """`kept` is all that the threads read and write, which so outlasts them."""
    library.mag_close_mailbox(box)


def _experts(layer: TiledLayer, address_of: Callable[[Weight], int]) -> Record:
    op = layer.op
    *first, down = map(_matrix, op.stacks, layer.stacks)
    return record(
        "TiledExperts",
        **dict(zip(("weight", "up"), first, strict=False)),
        down=down,
        activation=formula_record(op.hidden, address_of),
        experts=op.count,
        active=op.ids.width,
        blob_bytes=layer.memory.shape[1],
    )


def _matrix(weight: Weight, stack: TiledStack) -> Record:
    offsets = stack._asdict()
    return record(
        "TiledMatrix",
        data=offsets.pop("address"),
        codebook=codebook_of(weight.layout),
        layout=LAYOUTS.index(weight.layout),
        rows=weight.shape[1],
        columns=weight.shape[2],
        **offsets,
    )
