"""The problems of the learned search. This file needs only ASE and tblite, so that peers' environments can read it."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
from ase.build import fcc111
from ase.calculators.calculator import Calculator
from ase.calculators.emt import EMT
from ase.constraints import FixAtoms


class Salt(Calculator):
    """NaCl as unit charges with Born-Mayer repulsion, in eV and Angstrom."""

    implemented_properties = ("energy", "forces")

    def calculate(self, *arguments, **named):
        super().calculate(*arguments, **named)
        kind = (self.atoms.numbers == 17).astype(int)
        apart = self.atoms.positions[:, None] - self.atoms.positions
        r = np.linalg.norm(apart, axis=-1) + np.diag(np.full(len(kind), np.inf))
        coulomb = 14.399645 * np.outer(1 - 2 * kind, 1 - 2 * kind) / r
        repulsion = np.array([[424.097, 1256.31], [1256.31, 3488.9]])[kind[:, None], kind] * np.exp(-r / 0.317)
        forces = (((coulomb / r + repulsion / 0.317) / r)[..., None] * apart).sum(1)
        self.results = {"energy": (coulomb + repulsion).sum() / 2, "forces": forces}


def xtb(version):
    from tblite.ase import TBLite

    return TBLite(method=f"GFN{version}-xTB", verbosity=0)


def platinum(size):
    slab = fcc111("Pt", size, vacuum=10)
    slab.set_constraint(FixAtoms(range(len(slab))))
    return slab


class Metered(Calculator):
    """A new calculator for each call, with every energy and the CPU time that they took."""

    implemented_properties = ("energy", "forces")

    def __init__(self, build):
        super().__init__()
        self.build = build
        self.energies = []
        self.seconds = 0.0

    def calculate(self, atoms=None, *arguments, **named):
        super().calculate(atoms, *arguments, **named)
        started = time.process_time()
        self.energies.append(np.inf)
        try:
            copy = self.atoms.copy()
            copy.calc = self.build()
            forces = copy.get_forces(apply_constraint=False)
            self.results = {"energy": copy.get_potential_energy(), "forces": forces}
            self.energies[-1] = self.results["energy"]
        finally:
            self.seconds += time.process_time() - started


@dataclass(frozen=True)
class Problem:
    calculator: Callable
    lowest: float  # eV: the lowest known to us, not a published value
    limit: int  # calls, after which a run has missed
    within: float = 0.02
    support: Callable | None = None

    @property
    def target(self):
        return self.lowest + self.within


GFN1 = partial(xtb, 1)
GFN2 = partial(xtb, 2)
PROBLEMS = {
    "Cu15": Problem(EMT, 10.6575, 40),
    "Cu38": Problem(EMT, 20.0599, 80),
    "Au20": Problem(EMT, 8.7952, 64, within=0.01),
    "Pt55": Problem(EMT, 23.4294, 64),
    "Cu19Au19": Problem(EMT, 14.6450, 520),
    "Na18Cl18": Problem(Salt, -133.6465, 80),
    "Na32Cl32": Problem(Salt, -240.7044, 200),
    "Si10": Problem(GFN1, -488.8370, 100),
    "Au8": Problem(GFN1, -866.1068, 180),
    "C10": Problem(GFN2, -571.3169, 180),
    "Mg6O6": Problem(GFN2, -765.4474, 280),
    "Si16": Problem(GFN1, -784.1837, 640),  # docs/Si16.xyz is lower still, and counts as a hit
    "C24": Problem(GFN1, -1363.2327, 1000),
    "(H2O)6": Problem(GFN2, -829.8522, 200, within=0.01),
    "Cu7": Problem(EMT, 17.5186, 80, support=partial(platinum, (5, 5, 2))),
}
