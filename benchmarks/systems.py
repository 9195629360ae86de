"""Calls that alloy searches, refinements and scans take.

python benchmarks/systems.py alloys [CASE ...] [--seeds 20] [--budget 20000] [--large]
python benchmarks/systems.py refine [CASE ...]
python benchmarks/systems.py scan [--sizes 10 30] [--separate 10 14 18]
"""

import argparse
import tempfile
from pathlib import Path

from harness import header, row

# isort: split
import ase.io
import numpy as np
from ase.calculators.calculator import Calculator
from ase.calculators.emt import EMT
from ase.optimize import BFGS

from funnel_bo.potentials import Gupta, LennardJones, SuttonChen, as_potential
from funnel_bo.search import find_minimum, refine, scan


def copper_gold(*values):
    return dict(zip(("Cu-Cu", "Cu-Au", "Au-Au"), values, strict=True))


GUPTA = Gupta(
    A=copper_gold(0.0855, 0.1539, 0.2061),
    xi=copper_gold(1.224, 1.5605, 1.790),
    p=copper_gold(10.960, 11.05, 10.229),
    q=copper_gold(2.278, 3.0475, 4.036),
    r0=copper_gold(2.556, 2.556, 2.884),
)
MIXTURE = LennardJones(sigma={"Ar-Ar": 1.0, "Ar-Kr": 1.15, "Kr-Kr": 1.3})
ALLOYS = [(GUPTA, "Cu6Au32", -130.799948), (GUPTA, "Cu19Au19", -122.991484), (MIXTURE, "Ar13Kr25", -191.184019)]
LARGE_ALLOYS = [(MIXTURE, "Ar41Kr57", -590.787413), (MIXTURE, "Ar42Kr58", -604.796307)]


class AsCalculator(Calculator):
    """A built-in potential that is taken to be costly."""

    implemented_properties = ("energy", "forces")

    def __init__(self, potential):
        super().__init__()
        self.potential = potential

    def calculate(self, atoms, *arguments):
        super().calculate(atoms, *arguments)
        energy, gradient = as_potential(self.potential, atoms).evaluate(atoms.positions[None])
        self.results = {"energy": energy[0], "forces": -gradient[0]}


def xtb(method):
    from tblite.ase import TBLite

    return TBLite(method=f"{method}-xTB", verbosity=0)


# The first potential and its budget, and the second potential.
REFINEMENTS = {
    "Cu15": (EMT, 40, lambda: AsCalculator(GUPTA)),
    "Cu7Au6": (EMT, 40, lambda: AsCalculator(GUPTA)),
    "Pt13": (EMT, 40, lambda: AsCalculator(SuttonChen(10, 8, 34.408, 0.019833, 3.92))),
    "(H2O)4": (lambda: xtb("GFN1"), 40, lambda: xtb("GFN2")),
    "Mg4O4": (lambda: xtb("GFN2"), 40, lambda: xtb("GFN1")),
}


def alloys(options):
    header("cluster", "hits", "median calls", "quartiles", "median miss")
    for potential, formula, energy in LARGE_ALLOYS if options.large else ALLOYS:
        if options.cases and formula not in options.cases:
            continue
        seeds = range(100, 100 + options.seeds)  # the moves were tuned on seeds below 20
        results = [find_minimum(potential, formula, options.budget, seed, stop_at=energy) for seed in seeds]
        gaps = np.array([result.energy - energy for result in results])
        calls = np.where(gaps < 1e-4, [result.isomers[0].first_call for result in results], np.inf)
        low, median, high = np.quantile(calls, [0.25, 0.5, 0.75], method="higher")
        miss = f"{np.median(gaps[gaps >= 1e-4]):.2f}" if np.isinf(calls).any() else ""
        row(formula, f"{np.isfinite(calls).sum()} of {len(calls)}", f"{median:,.0f}", f"{low:,.0f}-{high:,.0f}", miss)


def refinements(options):
    header("cluster", "isomers", "refine", "BFGS", "share", "refine less BFGS, eV")
    for formula in options.cases or REFINEMENTS:
        first, budget, second = REFINEMENTS[formula]
        with tempfile.TemporaryDirectory() as folder:
            find_minimum(first(), formula, budget, out=folder, window=2.0)
            result = refine(folder, second())
            starts = ase.io.read(Path(folder, "isomers.extxyz"), ":")
        ours = {origin: isomer.energy for isomer in result.isomers for origin in isomer.origins}
        calls = 0
        gaps = []
        for rank, atoms in enumerate(starts, 1):
            atoms.calc = second()
            optimiser = BFGS(atoms, logfile=None)
            optimiser.run(fmax=0.02, steps=500)
            calls += optimiser.nsteps + 1
            gaps.append(ours.get(rank, np.nan) - atoms.get_potential_energy())
        spread = f"{np.min(gaps):+.3f} to {np.max(gaps):+.3f}"
        row(formula, len(starts), result.evaluations, calls, f"{result.evaluations / calls:.2f}", spread)


def scans(options):
    result = scan(EMT(), "Cu{}..{}".format(*options.sizes), seed=options.seed)
    header("size", "scan: energy", "calls", "separate: energy", "calls")
    for point in result.points:
        is_wanted = options.separate is None or point.count in options.separate
        alone = find_minimum(EMT(), point.composition, seed=options.seed) if is_wanted else None
        row(
            point.count,
            f"{point.energy:.4f}",
            point.evaluations,
            *((f"{alone.energy:.4f}", alone.evaluations) if alone else ("", "")),
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    jobs = {"alloys": alloys, "refine": refinements, "scan": scans}
    parser.add_argument("job", choices=jobs)
    parser.add_argument("cases", nargs="*")
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--budget", type=int, default=20_000)
    parser.add_argument("--large", action="store_true")
    parser.add_argument("--sizes", type=int, nargs=2, default=(10, 30))
    parser.add_argument("--separate", type=int, nargs="*", help="the sizes to search alone too; by default all")
    options = parser.parse_args()
    jobs[options.job](options)
