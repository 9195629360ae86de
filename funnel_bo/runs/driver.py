"""find_minimum, and the choice of the search that it runs."""

import inspect
from collections.abc import Callable
from concurrent.futures import Executor
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import numpy as np
from ase import Atoms

from funnel_bo._support import storage
from funnel_bo.potentials.base import HostPotential, Potential
from funnel_bo.relax.requests import is_compiled
from funnel_bo.runs.opening import open_run
from funnel_bo.runs.request import Limits, Request
from funnel_bo.runs.result import Progress, SearchResult
from funnel_bo.runs.run import Run
from funnel_bo.search.direct import DirectSearch
from funnel_bo.search.protocol import Problem, Search


def default_budget(potential: Potential, n: int) -> int:
    """Calls for a cluster of n atoms; the slower the kind of potential, the fewer."""
    if is_compiled(potential):
        return min(max(40 * n, 3_000), 10_000)
    return min(max((100 if isinstance(potential, HostPotential) else 200) * n, 1_000), 20_000)


def choose_search(request: Request, problem: Problem, method: str | None) -> tuple[Search, Limits]:
    """The search, and the limits with their defaults. ``method`` is that of the run that is resumed, if one is."""
    limits = request.limits
    if limits.budget is None and limits.seconds is None:
        limits = replace(limits, budget=default_budget(problem.potential, len(problem.system)))
    return DirectSearch(problem), limits


def find_minimum(
    potential: Any,
    composition: int | str | Atoms,
    budget: int | None = None,
    seed: int = 0,
    policy: str = "gibbon",
    stop_at: float | None = None,
    q: int = 8,
    workers: int | Executor = 1,
    start: Any = None,
    out: storage.PathLike | None = None,
    *,
    resume: bool = False,
    seconds: float | None = None,
    call_timeout: float | None = None,
    descriptor: str | Callable[[np.ndarray], Any] = "default",
    length_scale: float | None = None,
    energy_scale: float | None = None,
    window: float | None = None,
    max_isomers: int = 20,
    progress: Callable[[Progress], None] | None = None,
) -> SearchResult:
    """Search for the lowest structure of a cluster.

    Args:
        potential: a `Potential`, an ASE calculator, a torch module of positions, or a `Factory` of one.
        composition: a number of atoms, a formula, or atoms whose box, arrays and info the calculator needs.
        budget: the most calls of the potential. It is never exceeded.
        policy: how proposals are picked: gibbon, ei, mes or mean. The controls are estimate, with no GP, and
            uniform, with no steering at all.
        stop_at: an energy that ends the run when it is reached. It does not steer.
        q: the most regrown proposals relaxed in a wave. A wave can keep about q workers busy.
        workers: a number of threads or processes, or any executor. It does not change the result.
        start: structures to start from: files, run folders, atoms or positions. The default is random.
        out: a folder for the results, the ledger of calls and the checkpoints.
        resume: go on with the run in ``out``, if it holds one. ``budget`` counts from that run's start.
        seconds: a limit on the time, after which no call is begun. Given alone, it replaces the default budget.
        call_timeout: the seconds after which a call counts as failed, and its programs are ended.
        descriptor: default, cna, ptm, or a function from ``(n, 3)`` positions to counts or shares.
        length_scale, energy_scale: the neighbour distance and bond energy, found automatically by default.
        window: how far above the best an isomer may lie; by default two bond energies.
        progress: called after each descent.

    Raises:
        SearchFailed, SearchInterrupted, RunNotSaved: each with the ``result`` so far.
    """
    with open_run(Request.of(locals()), choose_search) as run:
        while run.step():
            pass
        return run.finish()


def start_run(*arguments: Any, **named: Any) -> AbstractContextManager[Run]:
    """`find_minimum` for a caller who owns the loop: call `Run.step` while it returns true, then `Run.finish`."""
    given = inspect.signature(find_minimum).bind(*arguments, **named)
    given.apply_defaults()
    return open_run(Request.of(given.arguments), choose_search)
