"""Recover a potential's parameters from two thermal averages, by gradient descent through the sampler."""

import torch
from ase.cluster import Icosahedron

from funnel_bo.hmc import sample
from funnel_bo.potentials import LennardJones

KT = 0.1
start = torch.tensor(Icosahedron("Ar", 2, latticeconstant=1.53).positions).expand(64, 13, 3)


def spokes(positions):
    """The mean length of the twelve bonds to the centre, and their variance."""
    lengths = (positions[:, 1:] - positions[:, :1]).norm(dim=-1)
    return torch.stack([lengths.mean(1), lengths.var(1)], 1)


# These stand for a measurement.
measured = sample(LennardJones(epsilon=1.4, sigma=1.05), start, KT, n_samples=150, n_warmup=60).average(spokes)

epsilon = torch.tensor(1.0, dtype=torch.float64, requires_grad=True)
sigma = torch.tensor(1.0, dtype=torch.float64, requires_grad=True)
optimiser = torch.optim.Rprop([{"params": [epsilon], "lr": 0.05}, {"params": [sigma], "lr": 0.005}])
chains = sample(LennardJones(epsilon, sigma), start, KT, n_samples=10, seed=1, n_warmup=60)

for _ in range(30):
    chains = chains.continued(3).continued(15)  # the first few let the chains catch up with the last step
    loss = ((chains.average(spokes) / measured).log() / torch.tensor([0.02, 1.0])).square().sum()
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()

print(f"epsilon = {epsilon.item():.2f} and sigma = {sigma.item():.3f}, where the truth is 1.40 and 1.050")
assert abs(epsilon - 1.4) < 0.1 and abs(sigma - 1.05) < 0.005
