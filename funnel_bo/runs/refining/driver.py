"""refine: from a finished run to another run, whose starts are the first one's isomers."""

from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from ase import Atoms

from funnel_bo._support import checks, storage
from funnel_bo.oracle.ledger import Ledger, as_atoms
from funnel_bo.potentials.calculator import CalculatorPotential
from funnel_bo.rff.local.features import MAX_ELEMENTS
from funnel_bo.rff.local.model import LocalRFFModel
from funnel_bo.rff.local.units import USUAL_STRETCH, ModelUnits, stretch_of
from funnel_bo.runs.driver import request_for
from funnel_bo.runs.earlier import Earlier
from funnel_bo.runs.folder import read_run, stored_settings
from funnel_bo.runs.opening import open_run
from funnel_bo.runs.request import Limits, Request
from funnel_bo.runs.result import Progress, SearchResult
from funnel_bo.search.learned.arena import reduced_system
from funnel_bo.search.learned.settings import MAX_MOVING_ATOMS
from funnel_bo.search.protocol import Problem, Search
from funnel_bo.search.refinement.learned import COSINES, LearnedRefinement
from funnel_bo.search.refinement.plain import PlainRefinement
from funnel_bo.system.electrons import with_electrons
from funnel_bo.system.system import System

_PRIOR_FRAMES = 40


def _prior(first: Earlier, system: System, seed: int) -> LocalRFFModel | None:
    """The first run's model; or else one fitted to the lower half of its calls, if it recorded any."""
    if (first.path / "model.zip").exists():
        model = LocalRFFModel.load(first.path / "model.zip")
    else:
        calls = [call for call in Ledger(system.template, first.path / "calls.extxyz").calls if not call.failed]
        if not calls:
            return None
        calls.sort(key=lambda call: call.energy)
        chosen = np.unique(np.linspace(0, len(calls) // 2, _PRIOR_FRAMES).astype(int))
        unboxed = reduced_system(system, ModelUnits()).template
        model = LocalRFFModel.fit([as_atoms(calls[index], unboxed) for index in chosen], seed, n_features=COSINES)
    return model if model.units == ModelUnits() else None


def _choose(first: Earlier, request: Request, problem: Problem, method: str | None) -> tuple[Search, Limits]:
    """The model is for calls that are costly, on atoms of about their usual sizes in Angstrom."""
    system = problem.system
    is_in_angstrom = USUAL_STRETCH[0] < stretch_of(problem.starts[0], system.radii) < USUAL_STRETCH[1]
    fits = (~system.fixed).sum() <= MAX_MOVING_ATOMS and len(set(system.numbers)) <= MAX_ELEMENTS
    is_learnable = is_in_angstrom and fits and system.numbers.all()
    if isinstance(problem.potential, CalculatorPotential) and is_learnable:
        return LearnedRefinement(problem, _prior(first, system, problem.options.seed)), request.limits
    return PlainRefinement(problem), request.limits


def _finished_run(run: storage.PathLike) -> Earlier:
    first = None if stored_settings(run) is None else read_run(run)
    if first is None or not first.isomers:
        raise ValueError(f"run must be the folder of a search that has found something, but {run} is not")
    return first


def _check_same_starts(earlier: Earlier, starts: list[Atoms]) -> None:
    """Origins are ranks, which change when the first run is extended."""
    for given, stored in zip(starts, earlier.starts, strict=False):
        if not np.array_equal(given.positions, stored.positions):
            raise ValueError(f"cannot resume {earlier.path}: it refines other isomers than the run now holds")


def refine(
    run: storage.PathLike,
    potential: Any,
    budget: int | None = None,
    out: storage.PathLike | None = None,
    *,
    max_isomers: int | None = None,
    charge: int | None = None,
    spin: int | None = None,
    seed: int = 0,
    workers: int | Executor = 1,
    resume: bool = False,
    seconds: float | None = None,
    call_timeout: float | None = None,
    progress: Callable[[Progress], None] | None = None,
) -> SearchResult:
    """Relax the isomers of the search in the folder ``run`` under another potential, and rank them again.

    Each isomer of the result has ``origins``: the ranks, in the first run, of those that relaxed to it.

    Args:
        budget: the most calls of the potential. By default it takes what the isomers need, lowest first.
        out: another folder, for the results and the ledger. ``run`` is only read.
        max_isomers: refine only this many of the lowest.
        charge, spin: in place of the first run's.

    The other arguments, and what is raised, are as for `find_minimum`.
    """
    first = _finished_run(run)
    assert first.system is not None
    if out is not None and Path(out).resolve() == first.path.resolve():
        raise ValueError(f"out must be another folder than {run}, whose results are kept as they are")
    isomers = first.isomers[: None if max_isomers is None else checks.integer("max_isomers", max_isomers, 1)]
    system = replace(first.system, template=with_electrons(first.system.template, charge, spin, first.system.n_support))
    template = system.template
    starts = [Atoms(system.numbers, isomer.positions, cell=template.cell, pbc=template.pbc) for isomer in isomers]
    if resume and out is not None and stored_settings(out) is not None:
        _check_same_starts(read_run(out), starts)
    request = request_for(
        potential,
        system,
        budget,
        seed,
        workers=workers,
        start=starts,
        out=out,
        charge=charge,
        spin=spin,
        resume=resume,
        seconds=seconds,
        call_timeout=call_timeout,
        max_isomers=1_000,
        progress=progress,
    )
    with open_run(request, partial(_choose, first)) as refinement:
        while refinement.step():
            pass
        result = refinement.finish()
    if out is not None:
        from funnel_bo.runs.refining.figure import draw

        storage.save_figure(
            draw([each.energy for each in first.isomers[: len(refinement.problem.starts)]], first.summary, result),
            Path(out, "ranking.png"),
        )
    return result
