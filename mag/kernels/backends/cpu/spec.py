"""The CPU backend, before it is opened."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from mag.kernels.backends.spec import BackendSpec

if TYPE_CHECKING:
    from mag.kernels.memory.expert_worker import ExpertWorker
    from mag.kernels.runtime.backend import Activations, Backend


class CpuSpec(BackendSpec):
    """C kernels, which run on any machine that has a compiler."""

    device = "cpu"
    splits = True

    def open(self, index: int, activations: Activations) -> Backend:
        from mag.kernels.backends.cpu.backend import CpuBackend

        return CpuBackend(activations)

    def expert_worker(self) -> ExpertWorker:
        from mag.kernels.backends.cpu.mailbox_worker import MailboxWorker

        return MailboxWorker()

    def checks(self) -> Mapping[str, Callable[[], str]]:
        from mag.kernels.backends.cpu.build import find_compiler

        return {"compiler": lambda: find_compiler()[1].partition("\n")[0]}


SPEC = CpuSpec()
