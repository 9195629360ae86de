"""scan: one search after another, each starting from its neighbours' minima and from their model."""

import time
from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from ase import Atoms

from funnel_bo._support import checks, storage
from funnel_bo.moves.neighbouring import carried_over
from funnel_bo.moves.placing import Bodies
from funnel_bo.potentials.builtin import CompiledPotential
from funnel_bo.rff.local.model import LocalRFFModel
from funnel_bo.runs.driver import choose_search, request_for
from funnel_bo.runs.opening import open_run
from funnel_bo.runs.report import as_isomer
from funnel_bo.runs.request import Limits, Request
from funnel_bo.runs.result import Progress, RunNotSaved, SearchFailed, SearchInterrupted
from funnel_bo.runs.scan import folder, shared_model
from funnel_bo.runs.scan.result import ScanPoint, ScanProgress, ScanResult
from funnel_bo.runs.scan.series import Series, read_series, systems_of
from funnel_bo.runs.scan.visits import Visit, itinerary, lowest_isomers, visits_in
from funnel_bo.search.learned.search import LearnedSearch
from funnel_bo.search.protocol import Problem, Search
from funnel_bo.search.suitability import check_suits, sized
from funnel_bo.structure.neighbours import neighbour_distance
from funnel_bo.system.system import System

_SECOND_LOOK = 0.25  # of a composition's budget
_LEAST_CALLS = 5  # for which a second look is begun
_SEEDS = (3, 2, 1)  # from a neighbour's lowest isomer, and from the next ones
_FREE_SEEDS = 4  # times as many, where a model judges them


def _sharing_the_budget(share: float, request: Request, problem: Problem, method: str | None) -> tuple[Search, Limits]:
    """The whole budget of a composition chooses the kind of search, and this visit gets a share of it."""
    search, limits = choose_search(request, problem, method)
    return search, replace(limits, budget=limits.budget and max(int(share * limits.budget), 1))


def _without_limits(request: Request, problem: Problem, method: str | None) -> tuple[Search, Limits]:
    search, limits = choose_search(request, problem, method)
    return search, replace(limits, budget=None)


@dataclass
class _Scan:
    series: Series
    systems: list[System]
    settings: dict[str, Any]  # those that a resumed scan keeps
    request: Callable[..., Request]
    potential: Any
    out: Path | None
    progress: Callable[[ScanProgress], None] | None
    visits: list[Visit]
    model: LocalRFFModel | None = None

    def __post_init__(self) -> None:
        self.order = itinerary(self.series, self.systems)
        self.started = time.monotonic()

    def _folder(self, place: int) -> Path | None:
        composition = self.series.compositions[self.order[place]]
        return self.out and folder.visit_folder(self.out, composition, is_repeat=place >= len(self.series))

    def take_up(self) -> None:
        """Open the last finished search again: that checks the potential and the support, and brings back the model."""
        places = [place for place, visit in enumerate(self.visits) if visit.isomers]
        if not places:
            return
        last = self.visits[places[-1]]
        out = self._folder(places[-1])
        assert out is not None
        self.model = LocalRFFModel.load(out / "model.zip") if (out / "model.zip").exists() else None
        request = self.request(self.systems[last.index], out=out, resume=True, model=self.model)
        with open_run(request, _without_limits) as run:
            self.visits[places[-1]] = replace(last, evaluations=max(run.oracle.total, last.evaluations))

    def _sized(self, index: int) -> System:
        return sized(self.systems[index], _for_atoms(self.potential, self.systems[index]), self.visits[0].length)

    def _seeds(self, index: int) -> list[np.ndarray]:
        rng = np.random.default_rng([self.settings["seed"], len(self.visits)])
        seeds = []
        for neighbour in (index - 1, index + 1):
            for isomer, count in zip(lowest_isomers(self.visits, neighbour), _SEEDS, strict=False):
                source = Bodies(self._sized(neighbour))
                target = Bodies(self._sized(index))
                count *= 1 if self.model is None else _FREE_SEEDS
                seeds += [carried_over(source, isomer.positions, target, rng) for _ in range(count)]
        return seeds

    def _is_worth_a_second_look(self, index: int, seeds: list[np.ndarray]) -> bool:
        budget = self.settings["budget"]
        if budget is not None:
            return _SECOND_LOOK * budget >= _LEAST_CALLS
        best = lowest_isomers(self.visits, index)[0].positions
        return self.model is None or shared_model.promises_a_gain(self.model, self.systems[index], best, seeds)

    def _report(self, index: int, step: Progress) -> None:
        if self.progress is not None:
            calls = step.evaluations + sum(visit.evaluations for visit in self.visits)
            self.progress(ScanProgress(len(self.visits), len(self.order), self.series.compositions[index], calls))

    def visit(self, resume: bool) -> Visit:
        place = len(self.visits)
        index = self.order[place]
        is_repeat = place >= len(self.series)
        system = self.systems[index]
        seeds = self._seeds(index)
        if is_repeat and not self._is_worth_a_second_look(index, seeds):
            return Visit(index, [])
        starts = [Atoms(system.numbers, seed, cell=system.template.cell, pbc=system.template.pbc) for seed in seeds]
        request = self.request(
            system,
            start=starts,
            out=self._folder(place),
            resume=resume,
            model=self.model,
            progress=partial(self._report, index),
        )
        with open_run(request, partial(_sharing_the_budget, _SECOND_LOOK if is_repeat else 1 - _SECOND_LOOK)) as run:
            self.save()
            search = run.search
            may_settle = self.model is not None and run.limits.budget is None
            while run.step():
                if may_settle and isinstance(search, LearnedSearch) and shared_model.has_settled(search.record):
                    break
            result = run.finish()
        self.model = result.model
        self.settings |= {"potential": result.potential, "energy_unit": result.energy_unit}
        return Visit.of(index, result, result.length_scale or neighbour_distance(result.atoms.positions))

    def save(self) -> None:
        if self.out is not None:
            folder.write_record(self.out, self.settings, self.visits)

    def _point(self, index: int) -> ScanPoint:
        isomer = as_isomer(lowest_isomers(self.visits, index)[0], self._sized(index))
        isomer.atoms.info["point_group"] = isomer.point_group or ""
        return ScanPoint(
            composition=self.series.compositions[index],
            count=self.series.counts[index],
            atoms=isomer.atoms,
            energy=isomer.energy,
            point_group=isomer.point_group,
            converged=isomer.converged,
            evaluations=sum(visit.evaluations for visit in self.visits if visit.index == index),
        )

    def result(self) -> ScanResult | None:
        """Of the compositions that have been searched; it is also written to the folder."""
        if not self.visits:
            return None
        result = ScanResult(
            series=self.series,
            points=[self._point(index) for index in sorted({visit.index for visit in self.visits})],
            seconds=time.monotonic() - self.started,
            potential=self.settings["potential"],
            energy_unit=self.settings["energy_unit"],
            has_support=self.systems[0].n_support > 0,
        )
        if self.out is not None:
            folder.write_result(self.out, result)
        return result


def _for_atoms(potential: Any, system: System) -> CompiledPotential | None:
    return potential.for_atoms(system.template) if isinstance(potential, CompiledPotential) else None


def _settings(given: dict[str, Any], earlier: storage.Tree | None, out: Path | None) -> dict[str, Any]:
    """A resumed scan keeps what is not given, and refuses what is given otherwise."""
    if earlier is None:
        return given | {"seed": given["seed"] or 0}
    for name, value in given.items():
        if value is not None and value != earlier["settings"][name]:
            raise ValueError(f"cannot resume {out}: its {name} is {earlier['settings'][name]}, not {value}")
    return earlier["settings"]


def scan(
    potential: Any,
    series: str,
    budget: int | None = None,
    seed: int | None = None,
    out: storage.PathLike | None = None,
    *,
    support: Any = None,
    molecules: Any = None,
    charge: int | None = None,
    spin: int | None = None,
    learn: bool | None = None,
    workers: int | Executor = 1,
    resume: bool = False,
    call_timeout: float | None = None,
    progress: Callable[[ScanProgress], None] | None = None,
) -> ScanResult:
    """Search each composition of a series, such as ``"Cu10..30"``, ``"(H2O)2..8"`` or ``"Cu0..13Au13..0"``.

    Args:
        budget: the most calls for each composition. With none, learned searches end once their shared model
            has proved right, and direct ones have their usual budgets.
        seed: 0, unless the scan is resumed.
        out: a folder for the results, which holds a run folder for each search.

    The other arguments are as for `find_minimum`. So is what is raised, whose ``result`` is the scan so far.
    """
    members = read_series(series)
    if resume and out is None:
        raise ValueError("resume needs out, the folder of the scan")
    path = None if out is None else Path(out)
    earlier = None if path is None else folder.earlier_scan(path, resume)
    given = {"series": series.strip(), "learn": learn, "charge": charge, "spin": spin}
    given["budget"] = None if budget is None else checks.integer("budget", budget, 2)
    given["seed"] = None if seed is None else checks.integer("seed", seed)
    settings = _settings(given, earlier, path)
    electrons = {name: settings[name] for name in ("charge", "spin")}
    systems = systems_of(members, support, molecules, **electrons)
    for system in systems:
        if (built_in := _for_atoms(potential, system)) is not None:
            check_suits(built_in, system)
    request = partial(
        request_for,
        potential,
        **{name: settings[name] for name in ("budget", "seed", "learn")},
        **electrons,
        workers=workers,
        call_timeout=call_timeout,
        max_isomers=len(_SEEDS),
    )
    state = _Scan(members, systems, settings, request, potential, path, progress, visits_in(earlier) if earlier else [])
    state.take_up()
    try:
        while len(state.visits) < len(state.order):
            state.visits.append(state.visit(resume))
            state.save()
    except (SearchFailed, SearchInterrupted, RunNotSaved) as ending:
        ending.result = state.result()
        raise
    except KeyboardInterrupt:  # between two searches
        interruption = SearchInterrupted()
        interruption.result = state.result()
        raise interruption from None
    result = state.result()
    assert result is not None
    return result
