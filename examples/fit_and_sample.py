"""Learn a slow calculator from a few of its samples, then sample the fast model instead."""

from ase import Atoms
from ase.calculators.emt import EMT
from ase.calculators.singlepoint import SinglePointCalculator

from funnel_bo.hmc import sample
from funnel_bo.rff import RFFModel
from funnel_bo.search import find_minimum

KT = 0.03  # eV
start = find_minimum(EMT(), "Cu3Au", budget=200, learn=False).atoms


def labelled(positions):
    atoms = Atoms(start.numbers, positions)
    forces = EMT().get_forces(atoms)
    atoms.calc = SinglePointCalculator(atoms, energy=EMT().get_potential_energy(atoms), forces=forces)
    return atoms


# Training frames should be hotter than what you will sample, so that the chains stay inside them.
hot = sample(EMT(), [start] * 2, 1.5 * KT, n_samples=50, n_warmup=30, max_steps=6)
model = RFFModel.fit([labelled(x) for x in hot.positions.flatten(0, 1).numpy()], n_features=50, steps=50)

chains = sample(model, [start] * 32, KT, n_samples=100)
heat = (chains.energy.mean().item() - start.get_potential_energy()) / KT
print(f"{chains.ess:.0f} effective samples; {heat:.2f} kT above the minimum, where six harmonic modes give 3")
errors = [abs(model(x).item() - labelled(x).get_potential_energy()) for x in chains.positions[-1].numpy()]
assert max(errors) < 0.01 and chains.wall_share < 0.05
