"""An energy as a Pyro potential. A free molecule is pinned, or its density could not be normalised."""

from collections.abc import Callable

import torch
from torch import Tensor

from funnel_bo._support import checks

_PIN = 200.0  # holds the axes to about three degrees, and the centroid to a twentieth of the size


def pyro_potential(
    energy: Callable[[Tensor], Tensor], kT: float, reference: Tensor, moving: Tensor
) -> Callable[[dict[str, Tensor]], Tensor]:
    """Minus the log density of ``{"positions": (n_moving, 3)}``, pinned if no atom is frozen.

    The pin acts on the centroid and on axes that turn with the molecule. Its integral over all placements
    is the same for every shape, so it biases none.
    """
    kT = checks.positive("kT", kT)
    if reference.ndim != 2:
        raise ValueError(f"reference must be one (n, 3) structure, got shape {list(reference.shape)}")
    centred = reference - reference.mean(0)
    # Each axis is a fixed combination of the atoms: their coordinates along a principal axis of the reference.
    left, moments, _ = torch.linalg.svd(centred, full_matrices=False)
    weights = left.mT[: 2 if moments[1] > 0.05 * moments[0] else 1]

    def axes(positions: Tensor) -> Tensor:
        return torch.nn.functional.normalize(_orthogonalised(weights @ positions), dim=-1)

    home = axes(reference)
    size = centred.square().sum(-1).mean()

    def potential(parameters: dict[str, Tensor]) -> Tensor:
        positions = reference.index_copy(0, moving, parameters["positions"].to(reference))
        if len(moving) < len(reference):
            return energy(positions) / kT
        drift = (positions.mean(0) - reference.mean(0)).square().sum() / size
        return energy(positions) / kT + _PIN * (drift + (axes(positions) - home).square().sum())

    return potential


def _orthogonalised(vectors: Tensor) -> Tensor:
    first = vectors[:1]
    rest = vectors[1:]
    return torch.cat([first, rest - (rest @ first.mT) / first.square().sum() * first])
