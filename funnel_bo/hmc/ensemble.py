"""Averages by reweighting, which makes them differentiable.

Samples x_i were drawn with density p. Their weights at the potential's present parameters and at kT are
w_i = exp(-E(x_i) / kT) / p(x_i), normalised. The derivative of the sum of w_i f(x_i) is then the thermodynamic
one: <df> - Cov(f, d(E / kT)).
"""

import math
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from funnel_bo._support.tensors import as_float64, bookkeeping
from funnel_bo.hmc.walkers import Walkers

LEAST_SHARE = 0.1
N_BLOCKS = 16
_PROBES = 64
_COOLED_AT_ONCE = 256
Observable = Callable[[Tensor], Any]
Statistic = Callable[[Tensor, Tensor], Tensor]  # of (N,) weights and one kT


class UnevenWeightsWarning(RuntimeWarning):
    """An average rests on so few of the samples that neither it nor its error can be trusted."""


def _jackknife(estimates: Sequence[Tensor]) -> Tensor:
    """The standard error, from the estimates that each leave out one block."""
    stacked = torch.stack(list(estimates))
    if len(stacked) < 2:
        return torch.full_like(stacked[0], torch.nan)
    return stacked.std(0, correction=0) * math.sqrt(len(stacked) - 1)


def time_blocks(energy: Tensor) -> Tensor:
    """Numbers the ``(n_samples, n_chains)`` samples by the stretch of the run that they belong to."""
    count = min(N_BLOCKS, len(energy))
    return (torch.arange(len(energy), device=energy.device) * count // len(energy))[:, None].expand_as(energy)


@dataclass(frozen=True)
class Ensemble(ABC):
    """Every method takes one ``kT`` or a vector of them, which then is the result's leading axis, and may be
    given another ``potential`` of the same positions to reweight to."""

    positions: Tensor = field(repr=False)  # (n_samples, n_chains, ...)
    energy: Tensor = field(repr=False)  # (n_samples, n_chains); with the confining sphere's, if there is one
    acceptance: Tensor = field(repr=False)  # (n_chains,) mean probabilities
    divergences: Tensor = field(repr=False)  # (n_chains,) counts after warm-up
    wall_share: float  # of samples at which the model's wall, if it has one, was touched
    evaluations: int
    _walkers: Walkers = field(repr=False)

    @abstractmethod
    def _temperatures(self, kT: Any) -> Tensor:
        """``kT`` as a checked float64 tensor that keeps its graph."""

    @abstractmethod
    def _log_density(self) -> Tensor:
        """``(N,)``: log p at each sample, up to a constant."""

    @abstractmethod
    def _log_densities_without_each_block(self) -> Iterator[Tensor]:
        """The same from the other blocks alone, and infinite within the block, so that it weighs nothing."""

    @property
    def mass(self) -> Tensor:
        """The diagonal mass that warm-up chose, in the shape of one chain's positions."""
        return self._walkers.tuning.mass

    @property
    def radius(self) -> float:
        """Of the sphere that confines the atoms; infinite if there is none."""
        sphere = self._walkers.problem.sphere
        return math.inf if sphere is None else sphere.radius

    def average(self, observable: Observable, kT: Any = None, *, potential: Any = None) -> Tensor:
        """The thermal average of a function of a batch of positions, with gradients to parameters and kT."""
        return self._estimate(self._mean_of(observable), self._energies(potential), kT)

    def standard_error(self, observable: Observable, kT: Any = None, *, potential: Any = None) -> Tensor:
        """Of `average`, by a jackknife over blocks of samples."""
        with torch.no_grad():
            return _jackknife(list(self._left_out(self._mean_of(observable), self._energies(potential), kT)))

    def gradient_and_error(
        self, observable: Observable, inputs: Tensor | Sequence[Tensor], kT: Any = None, *, potential: Any = None
    ) -> tuple[Any, Any]:
        """The gradient of a scalar `average` by ``inputs``, and its standard error; each shaped like ``inputs``."""
        tensors = [inputs] if isinstance(inputs, Tensor) else list(inputs)
        with torch.enable_grad():
            mean = self._mean_of(observable)
            energies = self._energies(potential)
            average = self._estimate(mean, energies, kT)
            if average.numel() != 1:
                raise ValueError(f"gradient_and_error needs an average of one number, got shape {list(average.shape)}")
            if not average.requires_grad:
                raise ValueError("the average depends on no tensor that requires a gradient")
            gradients = torch.autograd.grad(average, tensors, retain_graph=True)
            parts = [torch.autograd.grad(x, tensors, retain_graph=True) for x in self._left_out(mean, energies, kT)]
        errors = tuple(_jackknife(estimates) for estimates in zip(*parts, strict=True))
        return (gradients[0], errors[0]) if isinstance(inputs, Tensor) else (gradients, errors)

    def mean_energy(self, kT: Any = None, *, potential: Any = None) -> Tensor:
        energies = self._energies(potential)
        return self._estimate(lambda weights, _: weights @ energies, energies, kT)

    def heat_capacity(self, kT: Any = None, *, potential: Any = None) -> Tensor:
        """The configurational part, Var(E) / kT^2, in units of Boltzmann's constant."""
        energies = self._energies(potential)
        return self._estimate(_heat_capacity_of(energies), energies, kT)

    def heat_capacity_error(self, kT: Any = None, *, potential: Any = None) -> Tensor:
        with torch.no_grad():
            energies = self._energies(potential)
            return _jackknife(list(self._left_out(_heat_capacity_of(energies), energies, kT)))

    def effective_share(self, kT: Any = None, *, potential: Any = None) -> Tensor:
        """Kish's effective number of samples over the number drawn at one temperature.

        It is 1 for even weights. Below `LEAST_SHARE`, averages raise an `UnevenWeightsWarning`.
        """
        with torch.no_grad():
            return self._over_temperatures(self._share, self._energies(potential), self._log_density(), kT)

    def cooled(self, positions: Tensor) -> Tensor:
        """A batch of samples with most of their vibration taken out, to tell their structures by."""
        with bookkeeping():
            return torch.cat([self._walkers.cooled(part) for part in positions.split(_COOLED_AT_ONCE)])

    def _share(self, weights: Tensor, _: Tensor) -> Tensor:
        return len(self._walkers.tuning.kT) / (len(weights) * weights.detach().square().sum())

    def _mean_of(self, observable: Observable) -> Statistic:
        samples = self.positions.flatten(0, 1)
        values = as_float64("the observable's values", observable(samples)).to(samples.device)
        if values.shape[:1] != samples.shape[:1]:
            shapes = f"{list(values.shape)} from {list(samples.shape)}"
            raise ValueError(f"observable must give a value for each leading row, but gave the shape {shapes}")
        return lambda weights, _: torch.tensordot(weights, values, 1)

    def _energies(self, potential: Any) -> Tensor:
        """``(N,)``, at the present parameters. The stored ones serve if nothing trains and nothing has changed."""
        problem = self._walkers.problem
        energy = problem.energy_of(potential)
        samples = self.positions.flatten(0, 1)
        stored = self.energy.flatten()

        def present(positions: Tensor) -> Tensor:
            return energy.with_graph(positions) + (0 if problem.sphere is None else problem.sphere.energy(positions))

        if potential is None:
            if energy.is_calculator:
                return stored
            stride = max(len(stored) // _PROBES, 1)
            with torch.enable_grad():
                probe = present(samples[::stride])
            change = (probe.detach() - stored[::stride]).abs().max()
            if not probe.requires_grad and change < 1e-6 * self._walkers.tuning.kT.min():
                return stored
        return present(samples)

    def _over_temperatures(self, statistic: Statistic, energies: Tensor, log_density: Tensor, kT: Any) -> Tensor:
        temperatures = self._temperatures(kT)
        values = [statistic(torch.softmax(-energies / t - log_density, 0), t) for t in temperatures.reshape(-1)]
        return torch.stack(values) if temperatures.ndim else values[0]

    def _estimate(self, statistic: Statistic, energies: Tensor, kT: Any) -> Tensor:
        shares = []

        def watched(weights: Tensor, temperature: Tensor) -> Tensor:
            shares.append(self._share(weights, temperature))
            return statistic(weights, temperature)

        estimate = self._over_temperatures(watched, energies, self._log_density(), kT)
        if not (least := float(torch.stack(shares).min())) >= LEAST_SHARE:
            message = (
                f"the weights are too uneven to trust: {least:.1%} of the samples count. "
                "Sample again nearer these parameters and this temperature"
            )
            warnings.warn(message, UnevenWeightsWarning, stacklevel=3)
        return estimate

    def _left_out(self, statistic: Statistic, energies: Tensor, kT: Any) -> Iterator[Tensor]:
        for log_density in self._log_densities_without_each_block():
            yield self._over_temperatures(statistic, energies, log_density, kT)


def _heat_capacity_of(energies: Tensor) -> Statistic:
    return lambda weights, kT: weights @ (energies - weights @ energies).square() / kT**2


def as_temperatures(name: str, kT: Any, device: torch.device) -> Tensor:
    temperatures = as_float64(name, kT).to(device)
    if temperatures.ndim > 1 or not temperatures.numel() or not (temperatures.isfinite() & (temperatures > 0)).all():
        raise ValueError(f"{name} must be positive and finite, in a vector at most, got {temperatures.tolist()}")
    return temperatures
