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
from funnel_bo.potentials.calculator import CalculatorPotential
from funnel_bo.relax.requests import is_compiled
from funnel_bo.runs.opening import open_run
from funnel_bo.runs.request import Limits, Request
from funnel_bo.runs.result import Progress, SearchResult
from funnel_bo.runs.run import Run
from funnel_bo.search.direct import DirectSearch
from funnel_bo.search.learned.settings import MAX_MOVING_ATOMS
from funnel_bo.search.protocol import Problem, Search

CHEAP_FROM = 1_000  # a budget this large says that a call costs less than the learned search's own time


def default_budget(potential: Potential, n: int) -> int:
    """Calls for a cluster of n atoms; the slower the kind of potential, the fewer."""
    if is_compiled(potential):
        return min(max(40 * n, 3_000), 10_000)
    return min(max((100 if isinstance(potential, HostPotential) else 200) * n, 1_000), 20_000)


def _should_learn(request: Request, problem: Problem, method: str | None) -> bool:
    if request.learn is not None:
        return request.learn
    if method is not None:
        return method != DirectSearch.method
    if request.model is not None:
        return True
    system = problem.system
    budget = request.limits.budget
    is_costly = isinstance(problem.potential, CalculatorPotential) and (budget is None or budget < CHEAP_FROM)
    if not is_costly:
        return False
    from funnel_bo.rff.local.features import MAX_ELEMENTS  # a direct search need not load the energy models

    return (~system.fixed).sum() <= MAX_MOVING_ATOMS and len(set(system.numbers)) <= MAX_ELEMENTS


def choose_search(request: Request, problem: Problem, method: str | None) -> tuple[Search, Limits]:
    """The search, and the limits with their defaults. ``method`` is that of the run that is resumed, if one is."""
    limits = request.limits
    if _should_learn(request, problem, method):
        from funnel_bo.search.learned.search import LearnedSearch

        ends_itself = limits.budget is None and limits.seconds is None
        return LearnedSearch(problem, ends_itself, request.model, request.device), limits
    if request.model is not None or request.device is not None:
        raise ValueError("model and device are for the learned search, but this one is direct; add learn=True")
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
    q: int | None = None,
    workers: int | Executor = 1,
    start: Any = None,
    out: storage.PathLike | None = None,
    *,
    learn: bool | None = None,
    support: Any = None,
    molecules: Any = None,
    charge: int | None = None,
    spin: int | None = None,
    resume: bool = False,
    seconds: float | None = None,
    call_timeout: float | None = None,
    descriptor: str | Callable[[np.ndarray], Any] = "default",
    length_scale: float | None = None,
    energy_scale: float | None = None,
    window: float | None = None,
    max_isomers: int = 20,
    model: Any = None,
    device: Any = None,
    progress: Callable[[Progress], None] | None = None,
) -> SearchResult:
    """Search for the lowest structure of a cluster.

    Args:
        potential: a `Potential`, an ASE calculator, a torch module of positions, or a `Factory` of one.
        composition: a number of atoms, a formula, or atoms whose box, arrays and info the calculator needs.
            A molecule in brackets, as in ``(H2O)6``, stays whole.
        budget: the most calls of the potential. It is never exceeded. With none, a learned search ends by itself.
        policy: how proposals are picked: gibbon, ei, mes or mean. The controls are estimate, with no GP, and
            uniform, with no steering at all.
        stop_at: an energy that ends the run when it is reached. It does not steer.
        q: the learned search's calls in a round, by default one for each worker; or the direct search's regrown
            proposals in a wave, by default 8.
        workers: a number of threads or processes, or any executor. With q given, it does not change the result.
        start: structures to start from: files, run folders, atoms or positions. The default is random.
        out: a folder for the results, the ledger of calls and the checkpoints.
        learn: search on a model that is learned from the calls, or else relax on the potential itself. By default
            it learns for an ASE calculator with a budget under 1,000.
        support: a periodic slab or a core to put the composition on, as atoms or a file. `FixAtoms` is honoured.
        molecules: files or atoms, or a map of names to them, for bracketed groups that are not known molecules.
        charge, spin: the total charge, and the multiplicity 2S + 1.
        resume: go on with the run in ``out``, if it holds one. ``budget`` counts from that run's start.
        seconds: a limit on the time, after which no call is begun. Given alone, it replaces the default budget.
        call_timeout: the seconds after which a call counts as failed, and its programs are ended.
        descriptor: default, cna, ptm, or a function from ``(n, 3)`` positions to counts or shares.
        length_scale, energy_scale: the neighbour distance and bond energy, found automatically by default.
        window: how far above the best an isomer may lie; by default two bond energies.
        model, device: an earlier result's model for the learned search to go on from, and where to compute it.
        progress: called after each descent or round.

    Raises:
        SearchFailed, SearchInterrupted, RunNotSaved: each with the ``result`` so far.
    """
    with open_run(Request.of(locals()), choose_search) as run:
        while run.step():
            pass
        return run.finish()


def request_for(*arguments: Any, **named: Any) -> Request:
    """From the arguments of `find_minimum`."""
    given = inspect.signature(find_minimum).bind(*arguments, **named)
    given.apply_defaults()
    return Request.of(given.arguments)


def start_run(*arguments: Any, **named: Any) -> AbstractContextManager[Run]:
    """`find_minimum` for a caller who owns the loop: call `Run.step` while it returns true, then `Run.finish`."""
    return open_run(request_for(*arguments, **named), choose_search)
