"""Search with a torch module. It gets each wave's structures as one batch, on its own device."""

import torch

from funnel_bo.search import find_minimum


class Morse(torch.nn.Module):
    def __init__(self, rho):
        super().__init__()
        self.register_buffer("rho", torch.tensor(rho, dtype=torch.float64))

    def forward(self, positions):  # (batch, n, 3) -> (batch,)
        i, j = torch.triu_indices(positions.shape[-2], positions.shape[-2], 1, device=positions.device)
        u = torch.exp(self.rho * (1 - (positions[:, i] - positions[:, j]).norm(dim=-1)))
        return (u * (u - 2)).sum(-1)


result = find_minimum(Morse(6.0).to("cuda" if torch.cuda.is_available() else "cpu"), 19, budget=1500)
print(f"{result.energy:.6f} after {result.evaluations} calls")
assert abs(result.energy + 68.492285) < 1e-5  # Doye and Wales (1997)
