"""An `Oracle` for whatever a user calls a potential."""

import logging
import os
from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from ase import Atoms

from funnel_bo.oracle.compiled import CompiledRunner
from funnel_bo.oracle.executors import OnExecutor
from funnel_bo.oracle.ledger import Ledger
from funnel_bo.oracle.oracle import Oracle
from funnel_bo.oracle.pools import Here, Pool
from funnel_bo.oracle.processes import Processes, thread_limits
from funnel_bo.oracle.worker import Job
from funnel_bo.potentials.base import HostPotential, Potential
from funnel_bo.potentials.builtin import CompiledPotential
from funnel_bo.potentials.calculator import CalculatorPotential, Factory
from funnel_bo.potentials.nesting import runs_a_program
from funnel_bo.relax.requests import is_compiled

logger = logging.getLogger(__name__)


def uses_programs(potential: Potential) -> bool:
    return isinstance(potential, CalculatorPotential) and any(map(runs_a_program, potential.calculators))


def _pool(
    source: Any, potential: Potential, template: Atoms, workers: int | Executor, timeout: float | None, stack: ExitStack
) -> Pool:
    if is_compiled(potential):
        return Here(potential)
    if not isinstance(workers, int):
        return OnExecutor(workers, Job.of(source, template, is_shared=True), timeout)
    if workers > 1 and timeout is None and not isinstance(potential, HostPotential):
        logger.info("a torch potential gets each wave as one batch, so no workers are started")
        return Here(potential)
    # Only in a worker can an outside program be ended with the search. The user's own object stays here if it can.
    is_guarded = os.name == "posix" and isinstance(source, Factory) and uses_programs(potential)
    if workers == 1 and timeout is None and not is_guarded:
        return Here(potential)
    job = Job.of(source, template, is_shared=workers > 1)
    if os.name == "posix":
        return Processes(job, workers, timeout)
    if timeout is not None:
        raise ValueError("call_timeout needs process groups, which this system lacks")
    from loky import ProcessPoolExecutor

    return OnExecutor(stack.enter_context(ProcessPoolExecutor(workers, env=thread_limits(workers))), job, None)


@contextmanager
def open_oracle(
    source: Any,
    potential: Potential,
    template: Atoms,
    *,
    budget: int | None = None,
    workers: int | Executor = 1,
    call_timeout: float | None = None,
    ledger_file: Path | None = None,
    records_built_in: bool = True,
) -> Iterator[Oracle]:
    """``potential`` is ``as_potential(source, template)``, as yet unused. Workers build their own from ``source``."""
    with ExitStack() as stack:
        pool = _pool(source, potential, template, workers, call_timeout, stack)
        if isinstance(potential, CompiledPotential) and is_compiled(potential) and not records_built_in:
            oracle = Oracle(pool, None, CompiledRunner(potential, workers), budget)
        else:
            redact = source.redacted if isinstance(source, Factory) else str
            oracle = Oracle(pool, Ledger(template, ledger_file), None, budget, redact)
        stack.callback(oracle.close)
        yield oracle
