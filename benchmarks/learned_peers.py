"""One run of GOFEE or BEACON on a problem of `learned_problems.py`, for `learned.py`. It prints a line of JSON.

    pip install agox==3.11.1 ase-gpatom==1.0.0 "ase==3.26.*" "numpy==2.2.*" tblite    # in an environment of its own

GOFEE has AGOX's default settings, put together without Ray, and the eight restarts that eight CPUs would make.
For each call BEACON relaxes its best structure, a rattled one and a random one. Neither was tuned.
"""

import harness  # noqa: F401  isort: skip

import contextlib
import json
import sys
import tempfile
import time
from unittest.mock import patch

import numpy as np
from ase import Atoms
from ase.data import covalent_radii

from learned_problems import PROBLEMS, Metered

BOX = 25.0


class Ended(BaseException):
    pass


class Limited(Metered):
    def __init__(self, problem, limit):
        super().__init__(problem.calculator)
        self.target = problem.target
        self.limit = limit

    def calculate(self, *arguments, **named):
        super().calculate(*arguments, **named)
        if self.energies[-1] <= self.target or len(self.energies) >= self.limit:
            raise Ended


def width_for(formula):
    """Of a cube in which the atoms take about a fifth of the room."""
    return float((20 * covalent_radii[Atoms(formula).numbers] ** 3).sum() ** (1 / 3))


def gofee(formula, support, calculator, seed):
    from agox import AGOX
    from agox.acquisitors import LowerConfidenceBoundAcquisitor
    from agox.collectors import StandardCollector
    from agox.databases import Database
    from agox.environments import Environment
    from agox.evaluators import LocalOptimizationEvaluator
    from agox.generators import RandomGenerator, RattleGenerator
    from agox.models.descriptors.fingerprint import Fingerprint
    from agox.models.GPR import GPR
    from agox.models.GPR.kernels import RBF, Constant, Noise
    from agox.models.GPR.priors import Repulsive
    from agox.postprocessors import RelaxPostprocess
    from agox.samplers import KMeansSampler

    width = 1.2 * width_for(formula)
    template = Atoms(cell=[BOX] * 3)
    corner = np.full(3, (BOX - width) / 2)
    if support is not None:
        template = support
        corner = np.append(support.cell.sum(0)[:2] / 2 - width / 2, support.positions[:, 2].max())
    environment = Environment(template, formula, confinement_cell=width * np.eye(3), confinement_corner=corner)
    database = Database("gofee.db", order=5)
    descriptor = Fingerprint(environment=environment)
    scales = Constant(0.01, (0.01, 0.01)) * RBF() + Constant(0.99, (0.99, 0.99)) * RBF()
    kernel = Constant(5000, (1, 1e5)) * scales + Noise(0.01, (0.01, 0.01))
    # The model starts Ray even when told not to use it.
    with patch("agox.utils.ray.pool_user.get_ray_pool", lambda: (None, {"CPU": 8})):
        model = GPR(descriptor, kernel, Repulsive(), n_optimize=8, use_ray=False, database=database)
    sampler = KMeansSampler(descriptor, database=database, sample_size=10)
    confinement = environment.get_confinement()
    generators = [RandomGenerator(**confinement), RattleGenerator(n_rattle=len(Atoms(formula)) // 4, **confinement)]
    collector = StandardCollector(
        {0: [10, 0], 5: [2, 8]}, generators=generators, sampler=sampler, environment=environment, order=1
    )
    acquisitor = LowerConfidenceBoundAcquisitor(model, kappa=2, order=3)
    constraints = environment.get_constraints()
    relaxer = RelaxPostprocess(
        acquisitor.get_acquisition_calculator(),
        optimizer_run_kwargs={"fmax": 0.05, "steps": 100},
        constraints=constraints,
        start_relax=2,
        order=2,
    )
    evaluator = LocalOptimizationEvaluator(
        calculator,
        optimizer_run_kwargs={"fmax": 0.05, "steps": 1},
        optimizer_kwargs={"logfile": None},
        constraints=constraints,
        gets={"get_key": "prioritized_candidates"},
        order=4,
    )
    AGOX(collector, relaxer, acquisitor, evaluator, database, seed=seed + 1).run(N_iterations=calculator.limit)


def beacon(formula, support, calculator, seed):
    from gpatom.beacon.beacon import BEACON, Checker, InitatomsGenerator, LowerBound, SurrogateOptimizer
    from gpatom.beacon.str_gen import AtomsRelaxer, RandomBox, Rattler
    from gpatom.gpfp.atoms_gp_interface import Model
    from gpatom.gpfp.avishart_hpfitter import HpFitterConstantRatio
    from gpatom.gpfp.fingerprint import FingerPrint
    from gpatom.gpfp.gp import GaussianProcess
    from gpatom.gpfp.prior import CalculatorPrior, RepulsivePotential

    assert support is None, "BEACON is set up here for free clusters"
    rng = np.random.RandomState(seed)
    width = 0.7 * width_for(formula)
    atoms = Atoms(formula, cell=[BOX] * 3)
    repulsion = RepulsivePotential(prefactor=10, rc=0.9)
    box = [((BOX - width) / 2, (BOX + width) / 2)] * 3
    starts = RandomBox(atoms, box=box, relaxer=AtomsRelaxer(repulsion), rng=rng)
    gp = GaussianProcess(hp={"scale": 1000.0, "weight": 100.0}, prior=CalculatorPrior(repulsion))
    model = Model(
        gp=gp,
        fp=FingerPrint(fp_args={"aweight": 1.0, "r_cutoff": 6.5, "a_cutoff": 3.5}),
        hp_optimizer=HpFitterConstantRatio(),
    )
    BEACON(
        calculator,
        model,
        InitatomsGenerator(starts, rgen=Rattler(atoms, rng=rng), nrattle=1, nbest=1, rng=rng),
        surropt=SurrogateOptimizer(),
        checker=Checker(dist_limit=1.0, rlimit=0.4, disconnect_limit=1.5),
        acq=LowerBound(kappa=2),
        ndft=calculator.limit,
        nsur=3,
    ).run()


def main():
    method, name, seed, limit = sys.argv[1:]
    problem = PROBLEMS[name]
    calculator = Limited(problem, int(limit))
    started = time.process_time()
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.chdir(folder),
        contextlib.redirect_stdout(sys.stderr),
        contextlib.suppress(Ended),
    ):
        {"gofee": gofee, "beacon": beacon}[method](name, problem.support and problem.support(), calculator, int(seed))
    print(json.dumps({"energies": calculator.energies, "own": time.process_time() - started - calculator.seconds}))


if __name__ == "__main__":
    main()
