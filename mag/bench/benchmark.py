"""Runs one workload against one target, and stores what came of it."""

from __future__ import annotations

import contextlib
import importlib
import secrets
import time
from collections.abc import Sequence
from dataclasses import replace

from mag import paths
from mag.bench import results
from mag.bench.results import Row, Run, RunSetup, State
from mag.bench.targets import Local, Remote, Target
from mag.bench.watch import BenchProgress, CancelledError, Watch
from mag.bench.workloads import Parameters, Workload
from mag.errors import MagError

_CONTENDED = ("tok/s", "seconds", "bytes")  # the units of figures that other requests can change


class Benchmark:
    """One run of a workload on a target.

    `run` blocks. Meanwhile any thread may read `progress` and `rows`, and call `cancel`.
    """

    def __init__(
        self,
        workload: Workload,
        parameters: Parameters,
        target: Target,
        neighbours: Sequence[Remote] = (),
    ) -> None:
        """`neighbours` are other servers on the target's machine, whose requests disturb it too."""
        if isinstance(target, Remote):
            if not workload.remote:
                raise MagError(f"the {workload.name} workload needs logits, so it takes no --url")
            parameters = replace(parameters, kv=())  # a server has the one that it was started with
        self.workload, self.parameters, self.target = workload, parameters, target
        self._watch, self._neighbours = Watch(parameters.rows), neighbours

    @property
    def progress(self) -> BenchProgress:
        return self._watch.progress

    @property
    def rows(self) -> tuple[Row, ...]:
        """Those measured so far."""
        return self._watch.rows

    def cancel(self) -> None:
        """`run` ends its requests, and returns the rows that it has."""
        self._watch.cancelled.set()

    def run(self) -> Run:
        """Raises `MagError` if it fails. However it ends, a run that has rows is stored."""
        from mag.bench import describe, remote
        from mag.bench.bystanders import Bystanders

        target, watch, started = self.target, self._watch, time.time()
        module = importlib.import_module(f"mag.bench.{self.workload.name}")
        setup = RunSetup(target.model or "")
        state: State = "failed"
        bystanders, others = None, 0
        try:
            with contextlib.ExitStack() as stack:
                if isinstance(target, Local):
                    target = replace(target, model=target.served.id)  # the default may change
                    setup = describe.local(target)
                    stack.enter_context(target.engine.tuning_held())
                else:
                    watch.stage(f"asking {target.url}")
                    setup = describe.with_client(watch.wait(remote.identify(target)))
                    target = replace(target, model=setup.model)
                if any(column.unit in _CONTENDED for column in self.workload.columns):
                    bystanders = Bystanders(target, self._neighbours, watch)
                module.measure(target, self.parameters, watch)
            state = "done"
        except CancelledError:
            state = "cancelled"
        except MagError as error:
            watch.note(f"It failed: {error}")
            raise
        finally:
            if isinstance(target, Local) and watch.rows:
                setup = describe.after(target, setup, compared_kv=bool(self.parameters.kv))
            if bystanders and watch.rows and (others := bystanders.count()):
                state, plural = "disturbed" if state == "done" else state, "s" * (others > 1)
                watch.note(f"Disturbed: {others:,} other request{plural} ran beside it.")
            run = self._store(started, state, setup, others)
        return run

    def _store(self, started: float, state: State, setup: RunSetup, others: int) -> Run:
        workload, stamp = self.workload, time.strftime("%Y%m%d-%H%M%S", time.gmtime(started))
        values = {p.name: getattr(self.parameters, p.field or p.name) for p in workload.parameters}
        run = Run(
            f"{stamp}-{secrets.token_hex(2)}",
            workload.name,
            started,
            time.time() - started,
            state,
            {k: list(v) if isinstance(v, tuple) else v for k, v in values.items() if v},
            setup,
            workload.columns,
            self.rows,
            self._watch.notes,
            others,
        )
        try:
            if run.rows:
                results.save(run)
        except OSError as error:  # the figures are worth more than their copy on disk
            note = f"It was not stored in {paths.bench_dir()}: {error.strerror}."
            return replace(run, notes=(*run.notes, note))
        return run
