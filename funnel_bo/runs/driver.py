"""find_minimum: check the request, calibrate or resume, and hand over to the run."""

import time
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from ase import Atoms

from funnel_bo._support import checks, storage
from funnel_bo._support.policies import SEARCH_POLICIES
from funnel_bo.potentials.adapt import as_potential
from funnel_bo.potentials.base import HostPotential, Potential
from funnel_bo.potentials.builtin import CompiledPotential
from funnel_bo.relax.requests import Units, evaluate_reduced, is_compiled
from funnel_bo.relax.scales import find_units
from funnel_bo.runs.folder import RunFolder
from funnel_bo.runs.result import Progress, SearchResult
from funnel_bo.runs.run import Limits, Run
from funnel_bo.runs.workers import Job, Workers, pickled
from funnel_bo.search.descriptors import describer
from funnel_bo.search.recipe import COMPILED_PACE, PAID_PACE, Recipe
from funnel_bo.search.state import State
from funnel_bo.search.terrain import Terrain
from funnel_bo.system.box import check_box
from funnel_bo.system.spacing import length_guess
from funnel_bo.system.starts import reduced_start, template_and_starts
from funnel_bo.system.system import System


def default_budget(potential: Potential, n: int) -> int:
    """Calls for a cluster of n atoms; the slower the kind of potential, the fewer."""
    if is_compiled(potential):
        return min(max(40 * n, 3_000), 10_000)
    return min(max((100 if isinstance(potential, HostPotential) else 200) * n, 1_000), 20_000)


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
        composition: a number of atoms, a formula, or atoms whose box, charges and info the calculator needs.
        budget: the most calls of the potential. Only converging the best structure may exceed it.
        policy: how proposals are picked: gibbon, ei, mes or mean; uniform is the control, with no GP.
        stop_at: an energy that ends the run when it is reached. It does not steer.
        q: the most regrown proposals relaxed in a wave. A wave can keep about q workers busy.
        workers: a number of threads or processes, or any executor. It does not change the result.
        start: structures to start from: files, run folders, atoms or positions. The default is random.
        out: a folder for the results and checkpoints.
        resume: go on with the run in ``out``, if it holds one. ``budget`` counts from that run's start.
        seconds: a limit on the time. Given alone, it replaces the default budget.
        descriptor: default, cna, ptm, or a function from ``(n, 3)`` positions to counts or shares.
        length_scale, energy_scale: the neighbour distance and bond energy, found automatically by default.
        window: how far above the best an isomer may lie; by default two bond energies.
        progress: called after each descent.

    Raises:
        SearchFailed, SearchInterrupted, RunNotSaved: each with the ``result`` so far.
    """
    started = time.monotonic()
    settings: dict[str, Any] = {
        "seed": checks.integer("seed", seed),
        "policy": checks.one_of("policy", policy, SEARCH_POLICIES),
        "q": checks.integer("q", q, 1, 1_000),
        "length_scale": checks.optional(checks.positive, "length_scale", length_scale),
        "energy_scale": checks.optional(checks.positive, "energy_scale", energy_scale),
        "window": checks.optional(checks.positive, "window", window),
        "max_isomers": checks.integer("max_isomers", max_isomers, 1, 1_000),
        "descriptor": descriptor if isinstance(descriptor, str) else getattr(descriptor, "__name__", "custom"),
    }
    budget = None if budget is None else checks.integer("budget", budget)
    seconds = checks.optional(checks.positive, "seconds", seconds)
    stop_at = checks.optional(checks.finite, "stop_at", stop_at)
    workers = workers if isinstance(workers, Executor) else checks.integer("workers", workers, 1, 1_024)
    describer(descriptor, 1.0)
    if resume and out is None:
        raise ValueError("resume needs out, the folder of the run")
    template, starts = template_and_starts(composition, start)
    adapted = as_potential(potential, template if template.numbers.all() else None)
    adapted.check_atoms(template)
    in_this_process = isinstance(workers, int) and (workers == 1 or not isinstance(adapted, HostPotential))
    shipped = b"" if in_this_process else pickled(potential)
    if budget is None and seconds is None:
        budget = default_budget(adapted, len(template))
    settings |= {"composition": str(template.symbols), "potential": adapted.name}

    with ExitStack() as stack:
        folder, state = None, None
        if out is not None:
            folder = RunFolder(out)
            stack.callback(folder.close)
            state = folder.open(settings, resume)
        if isinstance(adapted, HostPotential):
            stack.enter_context(_one_torch_thread())
        if state is None:
            guess = adapted.length_hint if isinstance(adapted, CompiledPotential) else length_guess(template)
            centre = np.zeros(3) if is_compiled(adapted) else template.cell.sum(0) / 2
            calibration = find_units(adapted, len(template), guess, centre, length_scale, energy_scale)
            units = calibration.units
        else:
            units = Units(**state["units"])
        check_box(template, units.length)
        terrain = Terrain.of(System(template), adapted, units, settings["window"])
        pace = COMPILED_PACE if is_compiled(adapted) else PAID_PACE
        describe = describer(descriptor, units.length)
        recipe = Recipe(terrain, describe, pace, policy, settings["q"], settings["seed"], max_isomers)
        search = State(recipe)
        pool = Workers(workers, adapted, Job(shipped, template, units, terrain, uuid.uuid4().hex))
        stack.callback(pool.close)
        run = Run(
            recipe, search, pool, Limits(budget, seconds, stop_at, settings["max_isomers"]), folder, progress, started
        )
        if state is None or folder is None:
            rng = np.random.default_rng(settings["seed"])
            search.starts = [reduced_start(frame, units.length, terrain.closest, rng) for frame in starts]
            search.cost.evaluations, search.cost.failures = calibration.calls, calibration.failures
        else:
            run.restore(state, folder.saved_best())
            _check_same_energies(adapted, units, search, folder)
        if folder is not None:
            folder.write_settings({**settings, "budget": budget, "seconds": seconds, "stop_at": stop_at})
        return run.to_the_end()


def _check_same_energies(potential: Potential, units: Units, search: State, folder: RunFolder) -> None:
    """A name cannot tell two calculators' settings or two modules' weights apart, but an energy can."""
    if (best := search.best) is None:
        return
    for _ in range(4):  # the potential may be one that fails now and then
        potential.reset()
        (energy,), _, error = evaluate_reduced(potential, units, best.positions[None])
        if abs(energy - best.energy) < 1e-3:
            return
    then, now = (units.zero + units.energy * value for value in (best.energy, energy))
    raise ValueError(
        f"cannot resume {folder.path} with another potential: its best structure had the energy {then:.8g}, "
        f"and now gives {error or format(now, '.8g')}"
    )


@contextmanager
def _one_torch_thread() -> Iterator[None]:
    """The GP's matrices are small: more threads only spin, and take cores from the workers."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)
