"""A BoTorch loop on a FunnelModel: find the lowest composition of five components."""

import torch
from botorch.acquisition import qLowerBoundMaxValueEntropy
from botorch.optim import optimize_acqf_discrete

from funnel_bo import FunnelModel
from funnel_bo.acquisition import LogExpectedImprovement, optimize_on_simplex

torch.manual_seed(0)
BEST = torch.tensor([0.5, 0.3, 0.0, 0.05, 0.15], dtype=torch.float64)
simplex = torch.distributions.Dirichlet(torch.ones(5, dtype=torch.float64))


def energy(shares):
    return -397 + 30 * (shares - BEST).square().sum(-1)


model = FunnelModel()
start = simplex.sample((10,))
model.observe(start, energy(start))

# A batch from BoTorch's own acquisition and optimiser. They maximise unless told otherwise.
table = simplex.sample((200,))
gibbon = qLowerBoundMaxValueEntropy(model, table, maximize=False)
batch, _ = optimize_acqf_discrete(gibbon, q=4, choices=table)
model.observe(batch, energy(batch))

# Ours minimise, and optimize_on_simplex proposes compositions that are in no table.
for _ in range(35):
    point, _ = optimize_on_simplex(LogExpectedImprovement(model), d=5)
    model.observe(point, energy(point))

print(f"lowest of {len(model)} evaluations: {model.incumbent:.3f}")
assert model.incumbent < -396.9
