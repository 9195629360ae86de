"""Search, fit an energy model to the calls that the search paid for, and heat the cluster on that model.

funnel-bo search Cu7 --potential emt --budget 300 --no-learn --out run
funnel-bo fit run --out model.pt
funnel-bo sample model.pt run --temperature 200..600
"""

import numpy as np
from ase.calculators.emt import EMT
from ase.io import read
from ase.units import kB

from funnel_bo.hmc import temper
from funnel_bo.rff import LocalRFFModel
from funnel_bo.search import find_minimum

best = find_minimum(EMT(), "Cu7", budget=300, learn=False, out="run").atoms
model = LocalRFFModel.fit(read("run/calls.extxyz", "::2"), n_features=100)  # small, so that this takes seconds

ladder = temper(model.potential(best), best, kB * np.geomspace(200, 600, 8), n_samples=100, n_warmup=60, max_steps=8)
for kelvin in (200, 400, 600):
    heat = ladder.heat_capacity(kB * kelvin).item()
    error = ladder.heat_capacity_error(kB * kelvin).item()
    print(f"{kelvin} K: a heat capacity of {heat:.1f} +- {error:.1f} k, where 15 harmonic modes give 7.5")

# The search never asked for hot structures, so check the model on some.
errors = []
atoms = best.copy()
for atoms.positions in ladder.positions[::10, -1].numpy():
    errors.append(abs(model(atoms).item() - EMT().get_potential_energy(atoms)))
print(f"on the hottest rung the model is off by {1e3 * np.mean(errors):.0f} meV on average")
assert np.mean(errors) < kB * 600
