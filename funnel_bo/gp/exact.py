"""The growing GP as a GPyTorch module: its parameters and its snapshot are kept in step."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Self

import torch
from botorch.optim.fit import fit_gpytorch_mll_scipy
from gpytorch.mlls import ExactMarginalLogLikelihood
from torch import Tensor

from funnel_bo._support import checks
from funnel_bo._support.tensors import CPU, Device, as_float64, bookkeeping
from funnel_bo.gp.botorch_face import SnapshotGP
from funnel_bo.gp.factor import padded
from funnel_bo.gp.fitting import Method
from funnel_bo.gp.hyperparameters import NAMES, Hyperparameters
from funnel_bo.gp.kernels import KERNELS, ROOTS
from funnel_bo.gp.modules import new_kernel, new_likelihood
from funnel_bo.gp.observations import REPEATS, TALLY, Observations
from funnel_bo.gp.posterior import Posterior
from funnel_bo.gp.schedule import Schedule
from funnel_bo.gp.surrogate import Surrogate

_PARAMETER_KEYS = (
    "covar_module.base_kernel.raw_lengthscale",
    "covar_module.raw_outputscale",
    "likelihood.noise_covar.raw_noise",
)


class GrowingGP(Surrogate, SnapshotGP):
    # BoTorch's tools build a model from data and then load another's state, to take only its hyperparameters.
    _loads_observations = True

    def __init__(self, metric: str, repeats: str, given: tuple[Any, ...], device: Device | None) -> None:
        kernel = KERNELS[checks.one_of("metric", metric, KERNELS)]
        with CPU, bookkeeping():
            super().__init__(None, None, new_likelihood())
            self.covar_module = new_kernel(kernel)
            self._start(metric, repeats, given, (), device)
            torch.nn.Module._apply(self, lambda tensor: tensor.to(self.device, torch.float64))
        # Direct references: going through the modules' attributes would add a tenth to a small prediction.
        self._raw = (
            (self.covar_module.base_kernel._parameters, "raw_lengthscale"),
            (self.covar_module._parameters, "raw_outputscale"),
            (self.likelihood.noise_covar._parameters, "raw_noise"),
        )
        self._adopt(self._posterior.hyperparameters)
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

    def _install(self, posterior: Posterior, version: int) -> None:
        if posterior.tallies is not self._posterior.tallies:
            self.likelihood.noise_covar.tallies = posterior.observations().tallies
        super()._install(posterior, version)

    # Hyperparameters live twice: as exact floats, and as the parameters that optimisers change.

    def _fingerprint(self) -> list[Any]:
        """Values on the CPU. Elsewhere reading them would wait, so identity and edit count stand in."""
        raw = [owner[name] for owner, name in self._raw]
        return [p.tolist() if p.is_cpu else (p.data_ptr(), p._version) for p in raw]

    @property
    def hyperparameters(self) -> Any:
        if self._fingerprint() != self._seen:
            self._read_parameters()
        return self._settings

    def _adopt(self, settings: Any) -> None:
        lengths = settings.length_scale if isinstance(settings.length_scale, tuple) else [settings.length_scale]
        values = (lengths, [settings.amplitude**2], [settings.noise_var])
        self._written = [[math.log(number) for number in numbers] for numbers in values]
        self._resize_length_scale(len(lengths))
        for (owner, name), logs in zip(self._raw, self._written, strict=True):
            data = owner[name].data
            data[...] = data.new_tensor(logs) if len(logs) > 1 else logs[0]
        self.covar_module.base_kernel.power = settings.power
        self._settings = settings
        self._seen = self._fingerprint()

    def _resize_length_scale(self, count: int) -> None:
        owner, name = self._raw[0]
        if owner[name].numel() != count:
            with bookkeeping():
                owner[name] = torch.nn.Parameter(owner[name].new_zeros(1, count), owner[name].requires_grad)

    def _read_parameters(self) -> None:
        """What was written into the parameters from outside counts as given."""
        with self._lock:
            values = [owner[name].flatten().tolist() for owner, name in self._raw]
            changes: dict[str, Any] = {}
            for name, power, new, old in zip(NAMES, (1, 0.5, 0.5), values, self._written, strict=True):
                if new != old:
                    changes[name] = [math.exp(power * log) for log in new] if new[1:] else math.exp(power * new[0])
            if changes:
                implied: dict[str, Any] = {"power": ROOTS} if len(set(values[0])) == 1 else {}
                self._settings = replace(self._settings, **changes, **implied)
                self.covar_module.base_kernel.power = self._settings.power
                self._version += 1
            for name in changes:
                self._schedule = self._schedule.with_free(name, False)
            self._written = values
            self._seen = self._fingerprint()

    def custom_fit(
        self,
        mll: Any,
        closure: Any = None,
        closure_kwargs: dict[str, Any] | None = None,
        optimizer: Callable[..., Any] | None = None,
        optimizer_kwargs: dict[str, Any] | None = None,
        **ignored: Any,
    ) -> Any:
        """What ``fit_gpytorch_mll`` calls. Our own fit does not depend on the units; an objective, an optimiser or
        priors of the caller's take over from where it ends."""
        kept = [name for name, (owner, key) in zip(NAMES, self._raw, strict=True) if not owner[key].requires_grad]
        is_one_given_length = self.hyperparameters.n_lengths == 1 and not self._schedule.free[0, 0]
        self._fit_now(kept, Method(plain=is_one_given_length))
        if closure or optimizer or type(mll) is not ExactMarginalLogLikelihood or any(mll.named_priors()):
            objective = closure and partial(closure, **(closure_kwargs or {}))
            (optimizer or fit_gpytorch_mll_scipy)(mll.train(), closure=objective, **(optimizer_kwargs or {}))
        return mll.eval()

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
        return (self._posterior.observations().descriptors.clone(),)

    @train_inputs.setter
    def train_inputs(self, value: Any) -> None:
        if value is not None:
            self.set_train_data(inputs=value)

    @property
    def train_targets(self) -> Tensor:
        return self._posterior.observations().energies

    @train_targets.setter
    def train_targets(self, value: Any) -> None:
        if value is not None:
            self.set_train_data(targets=value)

    def set_train_data(self, inputs: Any = None, targets: Any = None, strict: bool = True) -> None:
        """Replace the observations. If the old ones lead the new, their factor is kept."""
        with self._lock, bookkeeping():
            seen = self._posterior.observations()
            held = seen.descriptors
            held_energies = seen.energies
            if isinstance(inputs, tuple) and len(inputs) == 1:
                inputs = inputs[0]
            x = held if inputs is None else as_float64("inputs", inputs)
            y = held_energies if targets is None else as_float64("targets", targets)
            if x.ndim != 2 or y.shape != x.shape[:1] or (strict and x.shape != held.shape):
                wanted = f"{list(held.shape)} and [{len(held)}], or strict=False" if strict else "(n, d) and (n,)"
                raise ValueError(f"inputs and targets need shapes {wanted}; got {list(x.shape)}, {list(y.shape)}")
            x, y = self._incoming(x, y)
            n = len(held)
            if n and seen.tallies is None and torch.equal(x[:n], held) and y[:n].isfinite().all():
                if torch.equal(y[:n], held_energies):
                    self._observe(x[n:], y[n:])
                    return
                if not self._schedule.free.any():
                    posterior = self.snapshot()
                    relabelled = replace(posterior, energies=padded(y[:n].clone(), posterior.factor.capacity))
                    self._publish(relabelled.reweighted().observe(x[n:], y[n:]))
                    return
            settings = self.hyperparameters
            if self._schedule.free[0, 0]:  # the width may change
                settings = replace(settings, length_scale=Hyperparameters().length_scale, power=ROOTS)
            empty = self._posterior.rebuilt(seen.sliced(slice(0)), settings)
            if len(x):
                self._check_width(x, empty)
            filled = empty.observe(x, y)
            self._schedule = self._schedule.restarted()
            self._publish(self._kept_fitted(filled, empty))

    # A state dict carries the observations as well, as tensors, which BoTorch's rollbacks need.

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        contents = self._contents()
        seen = contents.seen.members(0)
        schedule = contents.schedule
        counters = [*schedule.free[0], schedule.changes[0], schedule.next_sites[0], schedule.next_changes[0]]
        values = {
            "observed_descriptors": seen.descriptors.clone(),
            "observed_energies": seen.energies,
            "observed_tallies": seen.energies.new_zeros(0, len(TALLY))
            if seen.tallies is None
            else seen.tallies.clone(),
            "fixed_prior_mean": contents.settings.prior_mean.reshape(()),
            "power_of_shares": contents.settings.power.reshape(()),
            "fitting_schedule": seen.energies.new_tensor([float(counter) for counter in counters]),
            f"metric_{self.metric}": seen.energies.new_ones(()),
            f"repeats_{self.repeats}": seen.energies.new_ones(()),
        }
        destination.update({prefix + key: value for key, value in values.items()})

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:
        for kind, options, own in (("metric", KERNELS, self.metric), ("repeats", REPEATS, self.repeats)):
            for option in options:
                if state_dict.pop(f"{prefix}{kind}_{option}", None) is not None and option != own:
                    raise ValueError(f"the state is from a model with {kind}={option!r}, but this one has {own!r}")
        keys = ("observed_descriptors", "observed_energies", "observed_tallies", "fixed_prior_mean", "fitting_schedule")
        descriptors, energies, tallies, fixed, counters = (state_dict.pop(prefix + key, None) for key in keys)
        with self._lock, bookkeeping():
            if descriptors is not None and energies is not None and self._loads_observations:
                self._load_observations(descriptors, energies, tallies)
            if fixed is not None:
                self.set_prior_mean(None if fixed.isnan() else fixed.item())
            # The parameters are taken here, ahead of their modules, or they would later count as set by hand.
            for (owner, name), key in zip(self._raw, _PARAMETER_KEYS, strict=True):
                if (value := state_dict.get(prefix + key)) is not None:
                    if name == "raw_lengthscale":
                        self._resize_length_scale(value.numel())
                    owner[name].data.copy_(value)
            self._read_parameters()
            power = state_dict.pop(prefix + "power_of_shares", None)
            self._configure(power=ROOTS if power is None else power.item())
            self._schedule = Schedule.start(1, ())
            if counters is not None:
                row = counters.cpu().numpy()[None]
                self._schedule = Schedule(row[:, :3].astype(bool), row[:, 3], row[:, 4], row[:, 5])
        super()._load_from_state_dict(state_dict, prefix, *arguments)

    def _load_observations(self, descriptors: Tensor, energies: Tensor, tallies: Tensor | None) -> None:
        tallies = tallies if tallies is not None and len(tallies) else None
        seen = Observations(descriptors.double(), energies.double(), tallies).to(self.device)
        held = self._posterior.observations()
        is_held = torch.equal(seen.descriptors, held.descriptors) and torch.equal(seen.energies, held.energies)
        if not is_held or tallies is not None or held.tallies is not None:
            settings = self.hyperparameters
            if settings.n_lengths not in (1, descriptors.shape[-1]):
                settings = replace(settings, length_scale=Hyperparameters().length_scale, power=ROOTS)
            self._publish(self._posterior.rebuilt(seen, settings))

    def load_state_dict(
        self,
        state_dict: Mapping[str, Any],
        strict: bool = True,
        keep_transforms: bool = True,
        assign: bool = False,
    ) -> Any:
        with self._lock:
            return torch.nn.Module.load_state_dict(self, state_dict, strict)
