"""The inverse-distance kernel, and its exact GP on energies and gradients."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, Self

import numpy as np
import torch
from ase import Atoms
from ase.data import atomic_numbers, chemical_symbols
from torch import Tensor

from funnel_bo._support import checks
from funnel_bo._support.marginal import Marginal
from funnel_bo._support.optimise import minimise_in_box
from funnel_bo._support.tensors import Device, resolve_device
from funnel_bo.potentials.base import Potential, as_positions
from funnel_bo.rff.frames import Frames, frozen_mask
from funnel_bo.rff.pairs import Pairs, pair_list

MAX_ROWS = 30_000
_FITTED_ROWS = 3_000


def _pair_name(symbols: Iterable[str]) -> str:
    return "-".join(sorted(symbols))


def _pair_names(numbers: np.ndarray, frozen: np.ndarray) -> list[str]:
    return [_pair_name(chemical_symbols[z] for z in pair) for pair in numbers[pair_list(frozen)]]


def _covariance(u: Tensor, jacobian: Tensor, v: Tensor, other: Tensor, variances: Tensor) -> Tensor:
    """Between the rows [energy, gradients] of two sets of frames, from inverse distances over length scales
    and their Jacobians. ``variances`` holds the magnitude and the constant, squared."""
    delta = u[:, None] - v
    k = variances[0] * torch.exp(-delta.square().sum(-1))
    # With the energy as a row of its own, every block is k (left x right + 2 J J').
    left = torch.nn.functional.pad(-2 * torch.einsum("arp,abp->arb", jacobian, delta), (0, 0, 1, 0), value=1.0)
    right = torch.nn.functional.pad(2 * torch.einsum("bsp,abp->abs", other, delta), (1, 0), value=1.0)
    padded = [torch.nn.functional.pad(j, (0, 0, 1, 0)).flatten(0, 1) for j in (2 * jacobian, other)]
    blocks = (padded[0] @ padded[1].mT).view(*left.shape, -1).addcmul_(left.unsqueeze(-1), right.unsqueeze(1))
    blocks = blocks * k[:, None, :, None]
    blocks[:, 0, :, 0] += variances[1]
    return blocks.flatten(2).flatten(0, 1)


def _training_rows(pairs: Pairs, frames: Frames) -> tuple[Tensor, Tensor, Tensor]:
    inverse, jacobian, gradients = pairs.internal_rows(frames.positions, frames.gradients)
    return inverse, jacobian, torch.cat([(frames.energies - frames.energies.mean())[:, None], gradients], 1)


def _noisy_covariance(u: Tensor, jacobian: Tensor, variances: Tensor) -> Tensor:
    """``variances`` goes on with the noise of an energy and of a gradient component."""
    covariance = _covariance(u, jacobian, u, jacobian, variances)
    covariance.diagonal().add_(torch.cat([variances[2:3], variances[3].expand(jacobian.shape[1])]).repeat(len(u)))
    return covariance


class InverseDistanceKernel:
    """k = constant^2 + magnitude^2 exp(-sum over pairs of (1/r - 1/r')^2 / l^2). The exponent has no half.

    ``length_scales`` is one number, or one for each pair of elements: ``{"C-H": 0.4, ...}``.
    """

    def __init__(
        self, magnitude: float = 1.0, length_scales: float | Mapping[Any, float] = 1.0, constant: float = 1.0
    ) -> None:
        self.magnitude = checks.positive("magnitude", magnitude)
        self.constant = checks.positive("constant", constant)
        self.length_scales: float | dict[str, float]
        if not isinstance(length_scales, Mapping):
            self.length_scales = checks.positive("length_scales", length_scales)
            return
        self.length_scales = {}
        for key, value in length_scales.items():
            symbols = key.split("-") if isinstance(key, str) else list(key)
            if len(symbols) != 2 or not set(symbols) <= atomic_numbers.keys():
                raise ValueError(f"length_scales needs keys such as 'C-H', got {key!r}")
            self.length_scales[_pair_name(symbols)] = checks.positive(f"length_scales[{key!r}]", value)

    def __repr__(self) -> str:
        return f"InverseDistanceKernel({self.magnitude!r}, {self.length_scales!r}, {self.constant!r})"

    def pair_scales(self, numbers: np.ndarray, frozen: np.ndarray) -> np.ndarray:
        """``(n_pairs,)`` length scales."""
        names = _pair_names(numbers, frozen)
        scales = self.length_scales
        if isinstance(scales, dict) and (missing := sorted(set(names) - scales.keys())):
            raise ValueError(f"length_scales lacks {', '.join(missing)}")
        return np.array([scales[name] if isinstance(scales, dict) else scales for name in names])

    def __call__(self, a: Atoms, b: Atoms, frozen: Any = None) -> float:
        """The prior covariance of two structures' energies."""
        mask = frozen_mask(frozen, [a])
        pairs = Pairs.of(mask, resolve_device(None))
        first, second = (pairs.measure(as_positions(atoms.positions))[0].numpy() for atoms in (a, b))
        exponent = (((first - second) / self.pair_scales(a.numbers, mask)) ** 2).sum()
        return self.constant**2 + self.magnitude**2 * math.exp(-exponent)

    def fit(self, frames: Iterable[Atoms], frozen: Any = None, *, device: Device | None = None) -> Self:
        """Set the magnitude and length scales by the exact GP's marginal likelihood.

        Give it about 100 frames: 40 can mislead. It takes an even subset with at most 3,000 rows.
        """
        frames = list(frames)
        data = Frames.read(frames, resolve_device(device))
        mask = frozen_mask(frozen, frames)
        pairs = Pairs.of(mask, data.positions.device)
        inverse, jacobian, targets = _training_rows(pairs, data.spread(max(_FITTED_ROWS // (3 * len(pairs.moving)), 2)))
        names, kinds = np.unique(_pair_names(data.numbers, mask), return_inverse=True)
        unit = float(targets.square().mean().sqrt()) or 1.0
        y = targets.flatten() / unit

        def loss(flat: np.ndarray) -> tuple[float, np.ndarray]:
            logs = y.new_tensor(flat).requires_grad_()
            scales = logs[3:].exp()[kinds]
            magnitude = logs[0].exp()
            variances = magnitude**2 * torch.stack([logs.new_ones(()), logs.new_ones(()), *(2 * logs[1:3]).exp()])
            covariance = _noisy_covariance(inverse / scales, jacobian / scales, variances)
            marginal = Marginal(torch.linalg.cholesky(covariance.detach()), y)
            (slope,) = torch.autograd.grad(covariance, logs, marginal.slope())
            return marginal.minus_log().item() / len(y), slope.cpu().numpy() / len(y)

        # The noises are fitted too, relative to the magnitude, so that misfit does not shorten the scales.
        typical = math.log(float(inverse.max()))
        start = np.array([0, -5, -4, *np.full(len(names), typical - 0.5)])
        bounds = [(-5, 8), (-11, 0), (-10, 0), *[(typical - 4, typical + 4)] * len(names)]
        with torch.enable_grad():
            best = np.exp(minimise_in_box(loss, start, bounds, maxfun=30, ftol=2e-4).x)
        self.magnitude = self.constant = unit * float(best[0])
        self.length_scales = dict(zip(names.tolist(), best[3:].tolist(), strict=True))
        return self


class ExactGP(Potential):
    """The GP that `RFFModel.build` converges to. Time grows as the cube of frames times atoms."""

    def __init__(
        self,
        kernel: InverseDistanceKernel,
        frames: Iterable[Atoms],
        noise_var: float = 1e-6,
        grad_noise_var: float = 1e-4,
        frozen: Any = None,
        *,
        device: Device | None = None,
    ) -> None:
        frames = list(frames)
        data = Frames.read(frames, resolve_device(device))
        mask = frozen_mask(frozen, frames)
        self.pairs = Pairs.of(mask, data.positions.device)
        self.offset = data.energies.mean()
        checks.integer("the exact GP's number of rows", len(data) * (1 + 3 * len(self.pairs.moving)), 1, MAX_ROWS)
        noises = checks.positive("noise_var", noise_var), checks.positive("grad_noise_var", grad_noise_var)
        self.variances = data.energies.new_tensor([kernel.magnitude**2, kernel.constant**2, *noises])
        self.scales = data.energies.new_tensor(kernel.pair_scales(data.numbers, mask))
        inverse, jacobian, targets = _training_rows(self.pairs, data)
        self.u = inverse / self.scales
        self.jacobian = jacobian / self.scales
        self.lower = torch.linalg.cholesky(_noisy_covariance(self.u, self.jacobian, self.variances))
        alpha = torch.cholesky_solve(targets.view(-1, 1), self.lower).view_as(targets)
        # Contracted with the Jacobians now, so that a prediction costs one term a frame.
        self.directions = 2 * (alpha[:, None, 1:] @ self.jacobian)[:, 0]
        self.levels = alpha[:, 0] - (self.directions * self.u).sum(-1)
        self.offset = self.offset + self.variances[1] * alpha[:, 0].sum()

    def energy_and_gradient(self, positions: Any) -> tuple[Tensor, Tensor]:
        inverse, differences = self.pairs.measure(as_positions(positions).to(self.u))
        u = inverse / self.scales
        k = self.variances[0] * torch.exp(2 * u @ self.u.mT - self.u.square().sum(-1) - u.square().sum(-1, True))
        terms = k * (self.levels + u @ self.directions.mT)
        energy = terms.sum(-1)
        slopes = k @ self.directions + 2 * (terms @ self.u - energy.unsqueeze(-1) * u)
        return self.offset + energy, self.pairs.gradient(slopes / self.scales, inverse, differences)

    def variance(self, positions: Any) -> tuple[Tensor, Tensor]:
        """The latent variances of the energy and of each gradient component."""
        x = as_positions(positions).to(self.u)
        inverse, jacobian = self.pairs.jacobian(x.reshape(-1, *x.shape[-2:]))
        jacobian = jacobian / self.scales
        cross = _covariance(self.u, self.jacobian, inverse / self.scales, jacobian, self.variances)
        explained = torch.linalg.solve_triangular(self.lower, cross, upper=False).square().sum(0).view(len(inverse), -1)
        gradient_var = 2 * self.variances[0] * jacobian.square().sum(-1) - explained[:, 1:]
        energy_var = self.variances[:2].sum() - explained[:, 0]
        return energy_var.view(x.shape[:-2]), self.pairs.on_all_atoms(gradient_var).view(x.shape)
