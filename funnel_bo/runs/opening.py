"""From a request to a run that is ready for its first step, new or resumed."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from typing import Any

from ase import Atoms

from funnel_bo.oracle import identity
from funnel_bo.oracle.opening import open_oracle
from funnel_bo.oracle.oracle import Oracle
from funnel_bo.potentials.adapt import as_potential
from funnel_bo.potentials.calculator import CalculatorPotential, Factory
from funnel_bo.potentials.calls import Call
from funnel_bo.relax.requests import is_compiled
from funnel_bo.runs.earlier import Earlier
from funnel_bo.runs.folder import RunFolder, stored_support
from funnel_bo.runs.request import Limits, Request
from funnel_bo.runs.run import Run
from funnel_bo.search.protocol import Problem, Search
from funnel_bo.search.suitability import check_electrons, check_suits
from funnel_bo.system.box import check_box
from funnel_bo.system.build import build_system
from funnel_bo.system.electrons import with_electrons
from funnel_bo.system.spacing import length_guess
from funnel_bo.system.starts import in_order_of, read_starts, with_setting_of
from funnel_bo.system.system import System

logger = logging.getLogger(__name__)
ChooseSearch = Callable[[Request, Problem, str | None], tuple[Search, Limits]]
_SHORT_BONDS = 0.9  # of the covalent guess. Before any call, only a box too small even for these is refused.


def _system_and_starts(request: Request) -> tuple[System, list[Atoms]]:
    """The box, arrays and info come from the composition if it is atoms, or else from the first start.

    A support that a resumed run has stored need not be given again.
    """
    if isinstance(request.composition, System):
        return request.composition, read_starts(request.start)
    support = request.support
    if support is None and request.resume and request.out is not None:
        support = stored_support(request.out)
    system = build_system(request.composition, support=support, molecules=request.molecules)
    starts = in_order_of(system, read_starts(request.start))
    if starts and not (system.n_support or isinstance(request.composition, Atoms)):
        system = with_setting_of(system, starts[0])
    system = replace(system, template=with_electrons(system.template, request.charge, request.spin, system.n_support))
    return system, in_order_of(system, starts)


def _fixed_settings(problem: Problem, search: Search) -> dict[str, Any]:
    options = vars(search.problem.options)
    descriptor = options["descriptor"]
    return options | {
        "descriptor": descriptor if isinstance(descriptor, str) else getattr(descriptor, "__name__", "custom"),
        "composition": str(problem.system.template.symbols),
        "potential": problem.potential.name,
        "method": search.method,
    }


@contextmanager
def open_run(request: Request, choose_search: ChooseSearch) -> Iterator[Run]:
    """A request that is refused leaves the folder as it was."""
    started = time.monotonic()
    system, starts = _system_and_starts(request)
    with ExitStack() as stack:
        folder = None if request.out is None else stack.enter_context(RunFolder(request.out))
        earlier = None if folder is None else folder.earlier_run(request.resume)
        if earlier is not None:
            system, starts = earlier.continued_with(system, starts)
        potential = as_potential(request.potential, system.template if system.numbers.all() else None)
        potential.check_atoms(system.template)
        check_electrons(potential, request.charge, request.spin)
        if earlier is None:  # version 1 took alloys that it could not tell apart, and its runs may go on
            check_suits(potential, system)
        if isinstance(potential, CalculatorPotential):
            stack.callback(potential.close, owned=isinstance(request.potential, Factory))
            length = request.options.length_scale or _SHORT_BONDS * length_guess(system.template)
            check_box(system, length, periodic_only=False)
        problem = Problem(system, potential, starts, request.options)
        search, limits = choose_search(request, problem, earlier.settings["method"] if earlier else None)
        settings = _fixed_settings(problem, search)
        if earlier is not None:
            earlier.check_settings(settings)
        oracle = stack.enter_context(
            open_oracle(
                request.potential,
                potential,
                system.template,
                budget=limits.budget,
                workers=request.workers,
                call_timeout=limits.call_timeout,
                ledger_file=folder.ledger_file if folder else None,
                records_built_in=search.records_built_in,
            )
        )
        if folder is not None:
            settings |= asdict(limits)
            settings["potential_settings"] = identity.public_settings(request.potential, potential)
            settings["potential_digest"] = None if is_compiled(potential) else identity.digest(potential)
            stack.callback(identity.note_use, potential, settings["potential_digest"])
            if earlier is not None:
                _resume(earlier, search, oracle)
                if not is_compiled(potential):  # a built-in potential's name holds all its parameters
                    _check_same_potential(earlier, settings, search, oracle)
            folder.begin(settings, system, starts, oracle)
        stack.enter_context(oracle.interrupts)
        yield Run(problem, search, oracle, limits, folder, earlier, request.progress, started)


def _resume(earlier: Earlier, search: Search, oracle: Oracle) -> None:
    checkpoint = earlier.checkpoint
    if checkpoint is not None:
        search.restore(checkpoint["search"])
    if checkpoint is not None and checkpoint["unrecorded"] is not None:
        oracle.rewind(checkpoint["search"]["calls"], checkpoint["unrecorded"])
        return
    # Without a checkpoint of this version, the result's files know most.
    recorded = len(oracle.calls)
    known = checkpoint["search"]["calls"] if checkpoint else 0
    unrecorded = max(earlier.summary.get("evaluations", 0) - recorded, known)
    oracle.rewind(unrecorded, unrecorded)
    if checkpoint is not None or earlier.summary or not recorded:
        search.adopt(earlier.isomers)
    if checkpoint is None and earlier.summary:
        oracle.end_replay()


def _check_same_potential(earlier: Earlier, settings: dict[str, Any], search: Search, oracle: Oracle) -> None:
    """A name cannot tell two calculators' settings or two modules' weights apart, but an energy can.

    That costs a call, which is spared only where the very same potential goes on towards the same budget.
    """
    is_unchanged = all(settings[name] == earlier.settings[name] for name in ("potential_digest", "budget", "seconds"))
    if is_unchanged and settings["potential_digest"] is not None and settings["seconds"] is None:
        return
    # Low structures, since two potentials can agree where the atoms hardly bind.
    isomers = search.findings().isomers or earlier.isomers
    references = [Call(found.positions, found.energy, found.gradient) for found in isomers[:2]]
    references += sorted((call for call in oracle.calls if not call.failed), key=lambda call: call.energy)[:2]
    if not references:
        return
    if oracle.budget is not None and oracle.total >= oracle.budget:
        digests = {settings["potential_digest"], earlier.settings["potential_digest"]}
        if len(digests) == 2 and None not in digests:
            raise ValueError(
                f"cannot resume {earlier.path}: this may be another potential, and no call is left to find out; "
                f"raise the budget above {oracle.total:,}"
            )
        logger.info("the budget is spent, so the result is the stored one; this potential was not called")
        settings |= {name: earlier.settings[name] for name in ("potential_settings", "potential_digest")}
        return
    identity.check_same_energies(oracle, references, search.energy_scale)
