"""The growing GP as a GPyTorch module: its parameters and its snapshot are kept in step."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, Self

import torch
from gpytorch.constraints import Positive
from gpytorch.kernels import ScaleKernel
from gpytorch.likelihoods import GaussianLikelihood
from torch import Tensor

from funnel_bo._support import checks
from funnel_bo._support.tensors import CPU, Device, as_float64, bookkeeping
from funnel_bo.gp.botorch_face import SnapshotGP
from funnel_bo.gp.factor import padded
from funnel_bo.gp.hyperparameters import Hyperparameters
from funnel_bo.gp.kernels import KERNELS
from funnel_bo.gp.posterior import Posterior
from funnel_bo.gp.surrogate import Surrogate

_STATE_KEYS = ("observed_descriptors", "observed_energies", "fixed_prior_mean")


def _logarithmic() -> Positive:
    # Log parameters make fit_gpytorch_mll's steps independent of the energy unit.
    return Positive(transform=torch.exp, inv_transform=torch.log)


class GrowingGP(Surrogate, SnapshotGP):
    def __init__(self, metric: str, settings: Hyperparameters, device: Device | None) -> None:
        kernel = KERNELS[checks.one_of("metric", metric, KERNELS)]
        with CPU, bookkeeping():
            super().__init__(None, None, GaussianLikelihood(noise_constraint=_logarithmic()))
            base = kernel(lengthscale_constraint=_logarithmic())
            self.covar_module = ScaleKernel(base, outputscale_constraint=_logarithmic())
            self._start(metric, settings, (), device)
            for module in self.children():
                module.to(self.device, torch.float64)
        # Direct references: going through the modules' attributes would add a tenth to a small prediction.
        self._raw = (
            (base._parameters, "raw_lengthscale"),
            (self.covar_module._parameters, "raw_outputscale"),
            (self.likelihood.noise_covar._parameters, "raw_noise"),
        )
        self._adopt(settings)
        self.eval()

    def _beliefs(self) -> tuple[Posterior, Posterior]:
        posterior = self.snapshot()
        return posterior, posterior

    @property
    def batch_shape(self) -> torch.Size:
        return torch.Size()

    def _prior_mean(self) -> Tensor:
        # Not from snapshot(): an optimiser changes the parameters before each call, and it would refactorise.
        posterior = self._posterior
        if posterior.hyperparameters.prior_mean != self._settings.prior_mean:
            posterior = self.snapshot()
        return posterior.prior_mean

    # Hyperparameters live twice: as exact floats, and as the parameters that optimisers change.

    def _fingerprint(self) -> list[Any]:
        """Values on the CPU. Elsewhere reading them would wait, so identity and edit count stand in."""
        raw = [owner[name] for owner, name in self._raw]
        return [p.item() if p.is_cpu else (p.data_ptr(), p._version) for p in raw]

    @property
    def hyperparameters(self) -> Hyperparameters:
        if self._fingerprint() != self._seen:
            self._read_parameters()
        return self._settings

    def _adopt(self, settings: Hyperparameters) -> None:
        self._written = [math.log(v) for v in (settings.length_scale, settings.amplitude**2, settings.noise_var)]
        for (owner, name), value in zip(self._raw, self._written, strict=True):
            owner[name].data.fill_(value)
        self._settings = settings
        self._seen = self._fingerprint()

    def _read_parameters(self) -> None:
        with self._lock:
            values = [owner[name].item() for owner, name in self._raw]
            fields = zip(("length_scale", "amplitude", "noise"), (1, 0.5, 0.5), strict=True)
            changes: dict[str, Any] = {
                name: math.exp(power * new)
                for (name, power), new, old in zip(fields, values, self._written, strict=True)
                if new != old
            }
            if changes:
                self._settings = replace(self._settings, **changes)
                self._version += 1
            self._written, self._seen = values, self._fingerprint()

    def train(self, mode: bool = True) -> Self:
        if self.training and not mode:
            self._read_parameters()
        return super().train(mode)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Follow ``.to(...)`` to its device, but stay in float64: a float32 factor would be useless."""
        device = fn(self._posterior.energies.new_empty(0)).device
        if device == self.device:  # BoTorch's analytic acquisitions call .to() on every evaluation
            return self
        with self._lock, bookkeeping():
            self._read_parameters()
            self._move(device)
            torch.nn.Module._apply(self, lambda tensor: tensor.to(device))
            self._seen = self._fingerprint()
        return self

    # Training data

    @property
    def train_inputs(self) -> tuple[Tensor]:
        return (self._posterior.observations()[0].clone(),)

    @train_inputs.setter
    def train_inputs(self, value: Any) -> None:
        if value is not None:
            self.set_train_data(inputs=value)

    @property
    def train_targets(self) -> Tensor:
        return self._posterior.observations()[1]

    @train_targets.setter
    def train_targets(self, value: Any) -> None:
        if value is not None:
            self.set_train_data(targets=value)

    def set_train_data(self, inputs: Any = None, targets: Any = None, strict: bool = True) -> None:
        """Replace the observations. If the old descriptors lead the new ones, their factor is kept."""
        with self._lock, bookkeeping():
            held, held_energies = self._posterior.observations()
            if isinstance(inputs, tuple) and len(inputs) == 1:
                inputs = inputs[0]
            x = held if inputs is None else as_float64("inputs", inputs)
            y = held_energies if targets is None else as_float64("targets", targets)
            if x.ndim != 2 or y.shape != x.shape[:1] or (strict and x.shape != held.shape):
                wanted = f"{list(held.shape)} and [{len(held)}], or strict=False" if strict else "(n, d) and (n,)"
                raise ValueError(f"inputs and targets need shapes {wanted}; got {list(x.shape)}, {list(y.shape)}")
            x, y = self._incoming(x, y)
            n = len(held)
            if not (n and torch.equal(x[:n], held) and y[:n].isfinite().all()):
                self._replace_observations(x, y)
                return
            posterior = self.snapshot()
            relabelled = posterior
            if not torch.equal(y[:n], held_energies):
                relabelled = replace(posterior, energies=padded(y[:n].clone(), posterior.factor.capacity))
            grown = relabelled.observe(x[n:], y[n:])
            self._publish(grown.reweighted() if grown is relabelled is not posterior else grown)

    # A state dict carries the observations as well, as tensors, which BoTorch's rollbacks need.

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        fixed = self._settings.prior_mean
        energies = self.train_targets
        values = (self.train_inputs[0], energies, energies.new_full((), math.nan if fixed is None else fixed))
        destination.update({prefix + key: value for key, value in zip(_STATE_KEYS, values, strict=True)})
        destination[f"{prefix}metric_{self.metric}"] = energies.new_ones(())

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:
        for metric in KERNELS:
            if state_dict.pop(f"{prefix}metric_{metric}", None) is not None and metric != self.metric:
                raise ValueError(f"the state is from a {metric} model, but this one is {self.metric}")
        if all(prefix + key in state_dict for key in _STATE_KEYS):
            descriptors, energies, fixed = (state_dict.pop(prefix + key) for key in _STATE_KEYS)
            self.set_prior_mean(None if fixed.isnan() else fixed.item())
            self.set_train_data(descriptors, energies, strict=False)
        super()._load_from_state_dict(state_dict, prefix, *arguments)

    def load_state_dict(
        self,
        state_dict: Mapping[str, Any],
        strict: bool = True,
        keep_transforms: bool = True,
        assign: bool = False,
    ) -> Any:
        with self._lock:
            return torch.nn.Module.load_state_dict(self, state_dict, strict)
