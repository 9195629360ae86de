"""RFFModel: energies, gradients and their variances, as a torch module and a `Potential`."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from ase import Atoms
from torch import Tensor

from funnel_bo._support import checks, storage
from funnel_bo._support.tensors import Device, bookkeeping, resolve_device
from funnel_bo.potentials.base import Potential, as_positions
from funnel_bo.rff import training
from funnel_bo.rff.calculator import RFFCalculator
from funnel_bo.rff.exact import InverseDistanceKernel
from funnel_bo.rff.features import Features
from funnel_bo.rff.frames import Frames, check_atoms, frozen_mask
from funnel_bo.rff.pairs import Pairs, pair_images, pair_list
from funnel_bo.rff.pinning import pyro_potential
from funnel_bo.rff.predictor import Predictor
from funnel_bo.rff.regression import Regression, variance_factor
from funnel_bo.rff.symmetry import find_permutations
from funnel_bo.rff.wall import wall_limits, widest_safe_wall

_FORMAT = storage.Format("RFFModel")
MAX_FEATURES = 20_000
_CALIBRATION_FRAMES = 200
_JACOBIAN_ENTRIES = 2**24  # held at once
_LEAST_FRAMES_TO_FIT = 10


@dataclass(frozen=True)
class _State:
    """All that is stored, in float64."""

    frozen: np.ndarray
    features: Features
    regression: Regression
    witnesses: Frames  # in the regression, but unseen by any training of the frequencies
    wall: Tensor | None
    familiar: Frames | None = None  # some that the frequencies were trained on
    variance_factors: tuple[float, float] = (1.0, 1.0)


_RECORDS = {record.__name__: record for record in (_State, Features, Regression, Frames)}


def _to_tree(value: Any) -> Any:
    if is_dataclass(value):
        return {"record": type(value).__name__, **{f.name: _to_tree(getattr(value, f.name)) for f in fields(value)}}
    return {"tensor": value.cpu().numpy()} if isinstance(value, Tensor) else value


def _from_tree(node: Any, device: torch.device) -> Any:
    if not isinstance(node, dict):
        return node
    if "tensor" in node:
        return torch.from_numpy(node["tensor"]).to(device)
    return _RECORDS[node["record"]](**{k: _from_tree(v, device) for k, v in node.items() if k != "record"})


def _variance_factors(features: Features, regression: Regression, pairs: Pairs, frames: Frames) -> tuple[float, float]:
    """For energies and for gradients, from leaving each of ``frames`` out of the regression in turn."""
    scores, chunk = [], features.frames_per_chunk(1 + 3 * len(pairs.moving))
    for part in (frames[start : start + chunk] for start in range(0, len(frames), chunk)):
        targets = [(part.energies - regression.offset)[:, None], part.gradients[:, pairs.moving].flatten(1)]
        scores.append(regression.left_out_scores(features.rows(*pairs.jacobian(part.positions)), torch.cat(targets, 1)))
    return variance_factor(torch.cat(scores)[:, 0]), variance_factor(torch.cat(scores)[:, 1:])


class RFFModel(torch.nn.Module, Potential):
    """An energy model of one fixed set of atoms. Make it with `fit`, or with `build` from a kernel.

    Positions are ``(..., n, 3)``. Energies come out in float64 even after ``.float()``.
    """

    _like: Tensor

    def __init__(self, device: Device | None = None) -> None:
        super().__init__()
        # Follows .to(), and so tells the device and the precision of predictions.
        self.register_buffer("_like", torch.zeros(0, dtype=torch.float64, device=resolve_device(device)), False)
        self._stored: _State | None = None
        self._predictor: Predictor | None = None

    # Making a model

    def build(
        self,
        kernel: InverseDistanceKernel,
        frames: Iterable[Atoms],
        n_features: int = 2000,
        noise_var: float = 1e-6,
        grad_noise_var: float = 1e-4,
        frozen: Any = None,
        seed: int = 0,
        **keys: str | None,
    ) -> Self:
        """Draw features of ``kernel`` and regress on them. This converges to `ExactGP`, and has no wall.

        ``keys`` may be ``energy_key`` and ``forces_key``, where the frames use unusual ones.
        """
        count = checks.integer("n_features", n_features, 1, MAX_FEATURES)
        noises = checks.positive("noise_var", noise_var), checks.positive("grad_noise_var", grad_noise_var)
        rng = np.random.default_rng(checks.integer("seed", seed))
        with bookkeeping():
            data, mask = self._read(frames, frozen, keys)
            scales = kernel.pair_scales(data.numbers, mask)
            # The kernel's exponent has no half, so the frequencies' variance is 2 / l^2.
            frequencies = data.energies.new_tensor(math.sqrt(2) * rng.normal(size=(count, len(scales))) / scales)
            phases = data.energies.new_tensor(rng.uniform(0, 2 * math.pi, count))
            images = torch.arange(len(scales), device=phases.device)[None]
            features = Features(frequencies, phases, images, kernel.magnitude * math.sqrt(2 / count), kernel.constant)
            regression = Regression.empty(features, *noises, float(data.energies.mean()))
            self._absorb(_State(mask, features, regression, data.spread(_CALIBRATION_FRAMES), None), data)
        return self

    @classmethod
    def fit(
        cls,
        frames: Iterable[Atoms],
        seed: int = 0,
        *,
        n_features: int = 500,
        steps: int = 800,
        frozen: Any = None,
        wall: bool = True,
        device: Device | None = None,
        progress: Callable[[int, int], None] | None = None,
        **keys: str | None,
    ) -> Self:
        """Find the molecule's permutations, train the frequencies, calibrate, and add the wall.

        The result predicts in the same form as a built model, but no longer approximates a kernel. The wall
        keeps every distance near its training range, and so forbids reactions that the frames do not show.
        """
        count, steps = checks.integer("n_features", n_features, 1, MAX_FEATURES), checks.integer("steps", steps)
        rng, model = np.random.default_rng(checks.integer("seed", seed)), cls(device)
        with bookkeeping():
            data, mask = model._read(frames, frozen, keys)
            checks.integer("the number of frames", len(data), _LEAST_FRAMES_TO_FIT)
            pairs, order = Pairs.of(mask, model._like.device), rng.permutation(len(data)).tolist()
            inverse = pairs.measure(data.positions)[0]
            permutations = find_permutations(data.numbers, mask, data.positions.cpu().numpy())
            images = torch.from_numpy(pair_images(mask, permutations)).to(inverse.device)
            n_witnesses = min(max(len(data) // 16, 30), len(data) // 5, _CALIBRATION_FRAMES)
            room = max(8 * _JACOBIAN_ENTRIES // (inverse.shape[1] * 3 * len(pairs.moving)), _LEAST_FRAMES_TO_FIT)
            seen = data[order[n_witnesses:][:room]]
            seen_inverse, jacobian, slopes = pairs.internal_rows(seen.positions, seen.gradients)
            rows = (seen_inverse, jacobian, seen.energies, slopes)
            features, unit = training.train_features(pair_list(mask), images, rows, count, steps, rng, progress)
            noises = training.NOISE_VAR * unit**2, training.GRAD_NOISE_VAR * unit**2
            regression = Regression.empty(features, *noises, float(data.energies.mean()))
            witnesses, familiar = data[order[:n_witnesses]], seen.spread(_CALIBRATION_FRAMES)
            model._absorb(_State(mask, features, regression, witnesses, None, familiar), data)
            if wall:

                def with_wall(limits: Tensor) -> Any:
                    model._install(replace(model._state, wall=limits))
                    return model.energy_and_gradient

                with_wall(widest_safe_wall(with_wall, data.positions, inverse, images, pairs.moving, rng))
        return model

    def add_frames(self, frames: Iterable[Atoms], **keys: str | None) -> Self:
        """Update the weights, the calibration and the wall, without the earlier frames."""
        state = self._state
        with bookkeeping():
            data, wall = Frames.read(frames, self._like.device, self.numbers, **keys), state.wall
            if wall is not None:
                new = wall_limits(self._pairs.measure(data.positions)[0], state.features.images)
                wall = torch.stack([wall[0].minimum(new[0]), wall[1].maximum(new[1])])
            # New frames join the witnesses in proportion to their share of all frames.
            share = math.ceil(_CALIBRATION_FRAMES * len(data) / (len(data) + state.regression.count))
            witnesses = state.witnesses.spread(max(_CALIBRATION_FRAMES - share, 1)).joined(data.spread(share))
            self._absorb(replace(state, witnesses=witnesses, wall=wall), data)
        return self

    def _read(self, frames: Iterable[Atoms], frozen: Any, keys: dict[str, Any]) -> tuple[Frames, np.ndarray]:
        frames = [frames] if isinstance(frames, Atoms) else list(frames)
        return Frames.read(frames, self._like.device, None, **keys), frozen_mask(frozen, frames[0])

    def _absorb(self, state: _State, data: Frames) -> None:
        pairs, features, regression = Pairs.of(state.frozen, self._like.device), state.features, state.regression
        n_rows = 1 + 3 * len(pairs.moving)
        chunk = max(_JACOBIAN_ENTRIES // (n_rows * pairs.incidence.shape[1]), 1)
        for part in (data[start : start + chunk] for start in range(0, len(data), chunk)):
            inverse, jacobian, slopes = pairs.internal_rows(part.positions, part.gradients)
            regression = regression.add(features, inverse, jacobian, part.energies, slopes)
        factors = _variance_factors(features, regression, pairs, state.witnesses)
        if state.familiar is not None:
            # Few witnesses give few energies but many gradients. So measure on the gradients how much the
            # familiar frames flatter the model, and correct the familiar frames' many energies by that.
            # Energies are flattered a little less.
            flattered = _variance_factors(features, regression, pairs, state.familiar)
            carried_over = flattered[0] * (factors[1] / flattered[1]) ** 0.9
            factors = factors[0] ** 0.25 * carried_over**0.75, factors[1]
        self._install(replace(state, regression=regression, variance_factors=factors))

    def _install(self, state: _State) -> None:
        regression = state.regression
        with bookkeeping():
            self._predictor = Predictor.of(
                state.features, regression.weights, regression.offset, state.frozen, state.wall, self._like.dtype
            )
            self._stored, self._pairs = state, Pairs.of(state.frozen, self._like.device)

    # What it is

    @property
    def is_built(self) -> bool:
        return self._stored is not None

    @property
    def _state(self) -> _State:
        if self._stored is None:
            raise RuntimeError("the model is not built: call build(), or make it with RFFModel.fit() or .load()")
        return self._stored

    @property
    def numbers(self) -> np.ndarray:
        """The atomic numbers, in the order that positions must follow."""
        return self._state.witnesses.numbers.copy()

    @property
    def frozen(self) -> np.ndarray:
        """``(n,)`` booleans."""
        return self._state.frozen.copy()

    @property
    def n_permutations(self) -> int:
        return len(self._state.features.images)

    # Predictions

    def _prepare(self, positions: Any) -> tuple[Predictor, Tensor]:
        n, predictor, tensor = len(self._state.frozen), self._predictor, positions
        assert predictor is not None
        if isinstance(positions, Atoms):
            self.check_atoms(positions)
            tensor = positions.positions
        if not isinstance(tensor, Tensor):
            tensor = as_positions(tensor)
        if tensor.shape[-2:] != (n, 3):
            raise ValueError(f"positions must have shape (..., {n}, 3), got {list(tensor.shape)}")
        return predictor, tensor.to(predictor.phases)

    def check_atoms(self, atoms: Atoms) -> None:
        """Raise unless these are the model's elements, in its order, with no periodic cell."""
        check_atoms(atoms, self._state.witnesses.numbers, "the structure")

    def forward(self, positions: Any) -> Tensor:
        """Energies, in plain operations: autograd, vmap and Hessians all work."""
        predictor, tensor = self._prepare(positions)
        return predictor.energy(tensor)

    def energy_and_gradient(self, positions: Any) -> tuple[Tensor, Tensor]:
        """In closed form. The gradient is zero on frozen atoms."""
        predictor, tensor = self._prepare(positions)
        chunk = max((2**17 if tensor.is_cpu else 2**26) // (predictor.n_permutations * len(predictor.phases)), 16)
        if tensor.shape[:-2].numel() <= 1.5 * chunk:
            return predictor.energy_and_gradient(tensor)
        energies, gradients = zip(*map(predictor.energy_and_gradient, tensor.flatten(0, -3).split(chunk)), strict=True)
        return torch.cat(energies).view(tensor.shape[:-2]), torch.cat(gradients).view(tensor.shape)

    def wall_energy(self, positions: Any) -> Tensor:
        """The wall's part of the energy. Above zero, a distance has left the range of the training frames."""
        predictor, tensor = self._prepare(positions)
        inverse = predictor.pairs.measure(tensor)[0]
        return torch.zeros_like(inverse[..., 0]) if predictor.limits is None else predictor.wall(inverse)[0]

    def variance(self, positions: Any, calibrated: bool = True) -> tuple[Tensor, Tensor]:
        """Variances of the energy ``(...)`` and of each gradient component ``(..., n, 3)``.

        They include the noise, and are scaled to the errors on frames left out. ``calibrated=False`` gives
        the bare posterior variance.
        """
        state, tensor = self._state, self._prepare(positions)[1].double()
        regression, n_rows = state.regression, 1 + 3 * len(self._pairs.moving)
        parts = tensor.reshape(-1, *tensor.shape[-2:]).split(state.features.frames_per_chunk(n_rows))
        rows = (state.features.rows(*self._pairs.jacobian(part)) for part in parts)
        variances = torch.cat([regression.whiten(part).square().sum(-1) for part in rows])
        energy_var, gradient_var = variances[:, 0], variances[:, 1:]
        if calibrated:
            energy_var = state.variance_factors[0] * (energy_var + regression.noise_var)
            gradient_var = state.variance_factors[1] * (gradient_var + regression.grad_noise_var)
        return energy_var.reshape(tensor.shape[:-2]), self._pairs.on_all_atoms(gradient_var).view(tensor.shape)

    # Other faces

    def calculator(self) -> RFFCalculator:
        """An ASE calculator that uses this model."""
        return RFFCalculator(self)

    def pyro_potential(self, kT: float, reference: Any) -> Callable[[dict[str, Tensor]], Tensor]:
        """A ``potential_fn`` for Pyro's HMC and NUTS, of ``{"positions": (n_moving, 3)}``.

        Frozen atoms stay where ``reference`` has them. A free molecule is pinned to its place and
        orientation there, by a restraint that leaves its internal distribution exactly as it was.
        """
        return pyro_potential(self, kT, self._prepare(reference)[1], self._pairs.moving)

    # Storage

    def get_extra_state(self) -> Any:
        return _to_tree(self._stored)

    def set_extra_state(self, state: Any) -> None:
        if state is not None:
            with bookkeeping():
                self._install(_from_tree(state, self._like.device))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        before = (self._like.device, self._like.dtype)
        super()._apply(fn, recurse)
        if before != (self._like.device, self._like.dtype):
            self.set_extra_state(self.get_extra_state())
        return self

    def save(self, path: storage.PathLike) -> None:
        storage.save(path, _FORMAT, _to_tree(self._state))

    @classmethod
    def load(cls, path: storage.PathLike, device: Device | None = None) -> Self:
        model = cls(device)
        model.set_extra_state(storage.load(path, _FORMAT))
        return model
