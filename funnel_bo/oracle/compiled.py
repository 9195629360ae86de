"""Whole procedures on a built-in potential, whose calls cost too little to be handed out or written down singly."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import suppress

from funnel_bo.potentials.builtin import CompiledPotential
from funnel_bo.potentials.calls import Result
from funnel_bo.relax.requests import Procedure, Units, run_compiled

Plan = Callable[[], Procedure[Result]]  # a generator cannot be pickled, but what makes it can


def _carry_out(
    potential: CompiledPotential, units: Units, plan: Plan[Result], must_stop: Callable[[], bool]
) -> tuple[Result, int]:
    return run_compiled(potential, units, plan(), must_stop)


class CompiledRunner:
    def __init__(self, potential: CompiledPotential, workers: int | Executor) -> None:
        self.potential = potential
        self._threads = ThreadPoolExecutor(workers) if isinstance(workers, int) and workers > 1 else None
        self._executor = self._threads if isinstance(workers, int) else workers

    def run(
        self, units: Units, plans: Sequence[Plan[Result]], must_stop: Callable[[], bool]
    ) -> Iterator[tuple[Result, int]]:
        """Each plan's result and number of calls, in order. What an executor fails to do is done here."""
        futures = {}
        if self._executor is not None:
            ask_to_stop = must_stop if self._threads else bool  # another process cannot ask
            with suppress(RuntimeError):
                for index, plan in enumerate(plans):
                    futures[index] = self._executor.submit(_carry_out, self.potential, units, plan, ask_to_stop)
        for index, plan in enumerate(plans):
            done = None
            if index in futures and not (must_stop() and futures[index].cancel()):
                with suppress(Exception):
                    done = futures[index].result()
            yield done or _carry_out(self.potential, units, plan, must_stop)

    def close(self) -> None:
        if self._threads is not None:
            self._threads.shutdown(cancel_futures=True)
