"""RFFModel: energies, gradients and their variances, as a torch module and a `Potential`."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, Self

import numpy as np
import torch
from ase import Atoms
from torch import Tensor

from funnel_bo._support import checks, storage
from funnel_bo._support.tensors import Device, bookkeeping, resolve_device
from funnel_bo.potentials.base import Potential, as_positions
from funnel_bo.rff import schema, training
from funnel_bo.rff.calculator import RFFCalculator
from funnel_bo.rff.exact import InverseDistanceKernel
from funnel_bo.rff.features import Features
from funnel_bo.rff.frames import Frames, check_atoms, frozen_mask
from funnel_bo.rff.order import familiar_order, first_misordered
from funnel_bo.rff.pairs import Pairs, pair_images, pair_list
from funnel_bo.rff.pinning import pyro_potential
from funnel_bo.rff.predictor import Predictor
from funnel_bo.rff.regression import Regression
from funnel_bo.rff.state import JACOBIAN_ENTRIES, ModelState
from funnel_bo.rff.symmetry import find_permutations, has_too_many_orders
from funnel_bo.rff.wall import Wall

MAX_FEATURES = 20_000
LEAST_FRAMES_TO_FIT = 10
_CALIBRATION_FRAMES = 200


def _trained(
    data: Frames,
    frozen: np.ndarray,
    n_features: int,
    steps: int,
    rng: np.random.Generator,
    progress: Callable[[int, int], None] | None,
) -> ModelState:
    """Trained frequencies, with a regression that is still empty."""
    pairs = Pairs.of(frozen, data.positions.device)
    order = rng.permutation(len(data)).tolist()
    permutations = find_permutations(data.numbers, frozen, data.positions.cpu().numpy())
    images = torch.from_numpy(pair_images(frozen, permutations)).to(data.positions.device)
    n_witnesses = min(max(len(data) // 16, 30), len(data) // 5, _CALIBRATION_FRAMES)
    room = max(8 * JACOBIAN_ENTRIES // (images.shape[1] * 3 * len(pairs.moving)), LEAST_FRAMES_TO_FIT)
    seen = data[order[n_witnesses:][:room]]
    inverse, jacobian, slopes = pairs.internal_rows(seen.positions, seen.gradients)
    rows = (inverse, jacobian, seen.energies, slopes)
    features, unit = training.train_features(pair_list(frozen), images, rows, n_features, steps, rng, progress)
    noises = training.NOISE_VAR * unit**2, training.GRAD_NOISE_VAR * unit**2
    regression = Regression.empty(features, *noises, float(data.energies.mean()))
    witnesses = data[order[:n_witnesses]]
    return ModelState(frozen, permutations, features, regression, witnesses, familiar=seen.spread(_CALIBRATION_FRAMES))


def _wall_around(data: Frames, state: ModelState) -> Wall:
    return Wall.around(state.pairs.measure(data.positions)[0], data.energies, state.features.images)


def _upgrade_state_dict(model: "RFFModel", state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
    """Runs before torch copies the weights, so that a blank model has room for them."""
    if (tree := state_dict.get(prefix + "_extra_state")) is None:
        return
    with bookkeeping():
        tree = schema.FORMAT.upgraded(tree, tree.get("format_version", 1), "the state_dict")
        model._install(schema.from_tree(tree, model.weights.device))
    if "weights" in tree:  # version 1 had no parameter
        state_dict[prefix + "weights"] = model.weights.detach().clone()


class RFFModel(torch.nn.Module, Potential):
    """An energy model of one fixed set of atoms. Make it with `fit`, or with `build` from a kernel.

    Positions are ``(..., n, 3)``. Energies come out in float64 even after ``.float()``. The one parameter,
    ``weights``, holds each cosine's coefficient in eV.
    """

    def __init__(self, device: Device | None = None) -> None:
        super().__init__()
        self.weights = torch.nn.Parameter(torch.zeros(0, dtype=torch.float64, device=resolve_device(device)))
        self._stored: ModelState | None = None
        self._predictor: Predictor | None = None
        self.register_load_state_dict_pre_hook(_upgrade_state_dict)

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
        **label_options: Any,
    ) -> Self:
        """Draw features of ``kernel`` and regress on them. This converges to `ExactGP`, and has no wall.

        ``label_options`` are those of `read_labels`, such as ``energy_key`` and ``energy_unit``.
        """
        count = checks.integer("n_features", n_features, 1, MAX_FEATURES)
        noises = checks.positive("noise_var", noise_var), checks.positive("grad_noise_var", grad_noise_var)
        rng = np.random.default_rng(checks.integer("seed", seed))
        with bookkeeping():
            data, mask = self._read(frames, frozen, label_options)
            scales = kernel.pair_scales(data.numbers, mask)
            # The kernel's exponent has no half, so the frequencies' variance is 2 / l^2.
            frequencies = data.energies.new_tensor(math.sqrt(2) * rng.normal(size=(count, len(scales))) / scales)
            phases = data.energies.new_tensor(rng.uniform(0, 2 * math.pi, count))
            images = torch.arange(len(scales), device=phases.device)[None]
            features = Features(frequencies, phases, images, kernel.magnitude * math.sqrt(2 / count), kernel.constant)
            regression = Regression.empty(features, *noises, float(data.energies.mean()))
            state = ModelState(mask, np.arange(len(mask))[None], features, regression, data.spread(_CALIBRATION_FRAMES))
            self._install(state.with_frames(data))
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
        fixed_order: bool = False,
        device: Device | None = None,
        progress: Callable[[int, int], None] | None = None,
        **label_options: Any,
    ) -> Self:
        """Find the molecule's permutations, train the frequencies, calibrate, and add the wall.

        The result predicts in the same form as a built model, but no longer approximates a kernel. A cluster
        with more than a few like atoms is refused, unless ``fixed_order`` promises that they never trade places.
        """
        n_features = checks.integer("n_features", n_features, 1, MAX_FEATURES)
        steps = checks.integer("steps", steps)
        rng = np.random.default_rng(checks.integer("seed", seed))
        with bookkeeping():
            model = cls(device)
            data, mask = model._read(frames, frozen, label_options)
            if not fixed_order and has_too_many_orders(data.numbers, mask):
                raise ValueError(
                    f"the like atoms of {Atoms(data.numbers).get_chemical_formula()} can trade places, which would "
                    "change this model's energy. Fit a LocalRFFModel, or give fixed_order=True if they never do"
                )
            checks.integer("the number of frames", len(data), LEAST_FRAMES_TO_FIT)
            state = _trained(data, mask, n_features, steps, rng, progress)
            model._install(replace(state, wall=_wall_around(data, state) if wall else None).with_frames(data))
        return model

    def add_frames(self, frames: Iterable[Atoms], **label_options: Any) -> Self:
        """Update the weights, the calibration and the wall, without the earlier frames.

        What training has added to the weights since they were fitted is kept.
        """
        state = self._state
        with bookkeeping():
            data = Frames.read(frames, self.weights.device, self.numbers, **label_options)
            share = len(data) / (len(data) + state.regression.count)
            wall = state.wall and state.wall.joined(_wall_around(data, state), share)
            n_new = math.ceil(_CALIBRATION_FRAMES * share)
            witnesses = state.witnesses.spread(max(_CALIBRATION_FRAMES - n_new, 1)).joined(data.spread(n_new))
            self._install(replace(state, witnesses=witnesses, wall=wall).with_frames(data), self._training())
        return self

    def _read(self, frames: Iterable[Atoms], frozen: Any, options: dict[str, Any]) -> tuple[Frames, np.ndarray]:
        frames = [frames] if isinstance(frames, Atoms) else list(frames)
        return Frames.read(frames, self.weights.device, None, **options), frozen_mask(frozen, frames)

    def _training(self) -> Tensor:
        """How far the weights have been moved from the posterior mean."""
        return (self.weights.detach() - self._state.weights.to(self.weights)).double()

    def _install(self, state: ModelState, training: Tensor | float = 0.0) -> None:
        self._predictor = Predictor.of(state.features, state.offset, state.frozen, state.wall, self.weights.dtype)
        self._stored = state
        # The parameter stays the same object, for an optimiser that holds it.
        self.weights.data = (state.weights + training).to(self.weights.dtype)
        self.weights.grad = None

    # What it is

    @property
    def is_built(self) -> bool:
        return self._stored is not None

    @property
    def _state(self) -> ModelState:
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
        return len(self._state.permutations)

    @property
    def permutations(self) -> np.ndarray:
        """``(n_permutations, n)``: the orders of the atoms that all give exactly the same energy."""
        return self._state.permutations.copy()

    # Predictions

    def _prepare(self, positions: Any) -> tuple[Predictor, Tensor]:
        n = len(self._state.frozen)
        predictor = self._predictor
        tensor = positions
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

    def check_order(self, positions: Any) -> None:
        """Raise if a structure is one that the model knows, but with like atoms in another order."""
        tensor = self._prepare(positions)[1].detach().double()
        if found := first_misordered(self._state, tensor.reshape(-1, *tensor.shape[-2:])):
            raise ValueError(
                f"structure {found[0]} lists its like atoms in another order than the training frames, so the model "
                f"would be wrong for it. Take its atoms in the order {found[1].tolist()}, as model.reordered does"
            )

    def reordered(self, atoms: Atoms) -> Atoms:
        """A copy with the atoms in the model's order, as far as their bonds and their shape reveal it."""
        order = None
        if np.array_equal(np.sort(atoms.numbers), np.sort(self.numbers)):
            order = familiar_order(self._state, atoms.numbers, as_positions(atoms.positions).to(self.weights.device))
        ordered = atoms.copy() if order is None else atoms[order]
        self.check_atoms(ordered)
        return ordered

    def forward(self, positions: Any) -> Tensor:
        """Energies, in plain operations: autograd, vmap and Hessians all work, and gradients reach the weights."""
        predictor, tensor = self._prepare(positions)
        return predictor.energy(tensor, self.weights)

    def energy_and_gradient(self, positions: Any) -> tuple[Tensor, Tensor]:
        """In closed form. The gradient is zero on frozen atoms. There is a graph only if ``positions`` have one."""
        predictor, tensor = self._prepare(positions)
        weights = self.weights if tensor.requires_grad else self.weights.detach()
        chunk = max((2**17 if tensor.is_cpu else 2**26) // (predictor.n_permutations * weights.shape[0]), 16)
        if tensor.shape[:-2].numel() <= 1.5 * chunk:
            return predictor.energy_and_gradient(tensor, weights)
        parts = (predictor.energy_and_gradient(part, weights) for part in tensor.flatten(0, -3).split(chunk))
        energies, gradients = zip(*parts, strict=True)
        return torch.cat(energies).view(tensor.shape[:-2]), torch.cat(gradients).view(tensor.shape)

    def wall_energy(self, positions: Any) -> Tensor:
        """The wall's part of the energy. It needs both a distance outside the frames' range and a low energy."""
        predictor, tensor = self._prepare(positions)
        return predictor.lift(tensor, self.weights.detach())

    def variance(self, positions: Any, calibrated: bool = True) -> tuple[Tensor, Tensor]:
        """Variances of the energy ``(...)`` and of each gradient component ``(..., n, 3)``.

        They include the noise, are scaled to the errors on frames left out, and widen for structures unlike the
        frames. ``calibrated=False`` gives the bare posterior variance.
        """
        state = self._state
        tensor = self._prepare(positions)[1].double()
        variances = state.latent_variances(tensor.reshape(-1, *tensor.shape[-2:]))
        if calibrated:
            variances = state.calibrated(variances)
        return variances[:, 0].reshape(tensor.shape[:-2]), state.pairs.on_all_atoms(variances[:, 1:]).view(tensor.shape)

    # Other faces

    def calculator(self) -> RFFCalculator:
        """An ASE calculator that uses this model."""
        return RFFCalculator(self)

    def pyro_potential(self, kT: float, reference: Any) -> Callable[[dict[str, Tensor]], Tensor]:
        """A ``potential_fn`` for Pyro's HMC and NUTS, of ``{"positions": (n_moving, 3)}``.

        Frozen atoms stay where ``reference`` has them. A free molecule is pinned to its place and
        orientation there, by a restraint that leaves its internal distribution exactly as it was.
        """
        self.check_order(reference)
        return pyro_potential(self, kT, self._prepare(reference)[1], self._state.pairs.moving)

    # Storage

    def get_extra_state(self) -> Any:
        return self._stored and {"format_version": schema.FORMAT.version, **schema.to_tree(self._stored)}

    def set_extra_state(self, state: Any) -> None:
        """Nothing is left to do after `_upgrade_state_dict`."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        before = (self.weights.device, self.weights.dtype)
        training = self._training() if self.is_built else None
        super()._apply(fn, recurse)
        if training is not None and before != (self.weights.device, self.weights.dtype):
            with bookkeeping():
                device = self.weights.device
                self._install(schema.from_tree(schema.to_tree(self._state), device), training.to(device))
        return self

    def save(self, path: storage.PathLike) -> None:
        tree = {**schema.to_tree(self._state), "weights": self._state.weights + self._training()}
        storage.save(path, schema.FORMAT, storage.plain_copy("the model", tree))

    @classmethod
    def load(cls, path: storage.PathLike, device: Device | None = None) -> Self:
        tree = storage.load(path, schema.FORMAT)
        with bookkeeping():
            model = cls(device)
            model._install(schema.from_tree(tree, model.weights.device))
            if tree["weights"] is not None:
                model.weights.copy_(torch.from_numpy(tree["weights"]))
        return model
