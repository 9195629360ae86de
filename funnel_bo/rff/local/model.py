"""LocalRFFModel: the local energy model as a torch module, a `Potential` and an ASE calculator."""

from collections.abc import Callable, Iterable
from typing import Any, Self

import numpy as np
import torch
from ase import Atoms
from ase.data import covalent_radii
from torch import Tensor

from funnel_bo._support import checks, storage
from funnel_bo._support.tensors import Device, bookkeeping, resolve_device
from funnel_bo.potentials.base import Potential, as_positions
from funnel_bo.rff.calculator import RFFCalculator
from funnel_bo.rff.labels import read_labels
from funnel_bo.rff.local import stored
from funnel_bo.rff.local.features import BoundFeatures, LocalFeatures
from funnel_bo.rff.local.learner import Learner
from funnel_bo.rff.local.units import ModelUnits, units_for

MAX_WEIGHTS = 6_000  # each step of a fit costs their cube
_EXAMPLES = 40  # frames that set the length scales
_EVIDENCE_STEPS = 10
_USUAL_WEIGHTS = 1_200
_LEAST_COSINES = 400
_PAIRS_AT_ONCE = 2**15, 2**23  # on a CPU, where the cache decides, and elsewhere
_REMEMBERED_LAYOUTS = 8


class LocalRFFModel(torch.nn.Module):
    """An energy of any number of atoms of its elements, in any order. Make it with `fit`.

    It is a sum over pairs and over atoms, so moving, turning, mirroring or relabelling a structure changes nothing.
    ``weights`` is the posterior mean until an optimiser changes it.
    """

    element_energies: Tensor

    def __init__(self, device: Device | None = None) -> None:
        super().__init__()
        empty = torch.zeros(0, dtype=torch.float64, device=resolve_device(device))
        self.weights = torch.nn.Parameter(empty)
        self.units = ModelUnits()
        self._learner: Learner | None = None
        self._bound: dict[tuple[Any, ...], BoundFeatures] = {}
        # Not a buffer, which .float() would round: thousands of eV must leave digits for meV.
        self.element_energies = empty

    @classmethod
    def of(cls, learner: Learner, units: ModelUnits) -> Self:
        model = cls(learner.features.phases.device)
        model._install(learner, units)
        return model

    @classmethod
    def fit(
        cls,
        frames: Iterable[Atoms],
        seed: int = 0,
        *,
        n_features: int | None = None,
        device: Device | None = None,
        progress: Callable[[int, int], None] | None = None,
        **label_options: Any,
    ) -> Self:
        """Learn from frames that carry energies and forces. ``n_features`` counts each element's cosines."""
        rng = np.random.default_rng(checks.integer("seed", seed))
        labelled = read_labels(frames, **label_options).frames
        n_elements = len({number for atoms in labelled for number in atoms.numbers})
        count = max(_USUAL_WEIGHTS // n_elements, _LEAST_COSINES) if n_features is None else n_features
        count = checks.integer("n_features", count, 1, MAX_WEIGHTS // n_elements)
        units = units_for(labelled)
        examples = [units.reduced(atoms) for atoms in _examples(labelled, rng)]
        with bookkeeping():
            learner = Learner(LocalFeatures.draw(examples, covalent_radii, count, rng, resolve_device(device)))
            _teach(learner, units, labelled, progress)
            learner.adapt(_EVIDENCE_STEPS)
            return cls.of(learner, units)

    def add_frames(self, frames: Iterable[Atoms], **label_options: Any) -> Self:
        """Update the posterior exactly, without the earlier frames. ``weights`` goes back to its mean."""
        with bookkeeping():
            learner = self.learner.copy()
            _teach(learner, self.units, read_labels(frames, **label_options).frames, None)
            self._install(learner, self.units)
        return self

    def _install(self, learner: Learner, units: ModelUnits) -> None:
        weights = learner.fit.weights
        self.weights.data = weights.to(self.weights)
        self.weights.grad = None
        self.element_energies = learner.fit.element_energies(weights)
        self._learner = learner
        self.units = units
        self._bound = {}

    @property
    def learner(self) -> Learner:
        if self._learner is None:
            raise RuntimeError("the model is empty: make it with LocalRFFModel.fit() or .load()")
        return self._learner

    @property
    def elements(self) -> np.ndarray:
        """The atomic numbers that it knows."""
        return self.learner.features.elements.copy()

    def _features_on(self, atoms: Atoms) -> BoundFeatures:
        if not isinstance(atoms, Atoms):
            raise TypeError(f"atoms must be ase.Atoms, got {type(atoms).__name__}; for positions, use .potential()")
        cell = atoms.cell.array[atoms.pbc]
        key = (atoms.numbers.tobytes(), cell.tobytes(), self.learner.features.held(atoms).tobytes())
        if key not in self._bound:
            if len(self._bound) == _REMEMBERED_LAYOUTS:
                self._bound.clear()
            with bookkeeping():
                self._bound[key] = self.learner.features.on(self.units.reduced(atoms), self.weights.dtype)
        return self._bound[key]

    def _evaluate(self, atoms: Atoms, positions: Any, with_gradient: bool) -> tuple[Tensor, Tensor | None]:
        bound = self._features_on(atoms)
        given = atoms.positions if positions is None else positions
        tensor = (given if isinstance(given, Tensor) else as_positions(given)).to(self.weights)
        if tensor.shape[-2:] != (len(atoms), 3):
            raise ValueError(f"positions must have shape (..., {len(atoms)}, 3), got {list(tensor.shape)}")
        weights = bound.prepare(self.weights)
        chunk = max(_PAIRS_AT_ONCE[not tensor.is_cpu] // bound.layout.itself.numel(), 1)
        parts = (tensor.reshape(-1, len(atoms), 3) / self.units.length).split(chunk)
        energies, gradients = zip(*(bound.evaluate(weights, part, with_gradient) for part in parts), strict=True)
        energy = self.units.energy * (torch.cat(energies) + bound.composition @ self.element_energies)
        if not with_gradient:
            return energy.view(tensor.shape[:-2]), None
        return energy.view(tensor.shape[:-2]), self.units.force * torch.cat(gradients).reshape(tensor.shape)

    def forward(self, atoms: Atoms, positions: Any = None) -> Tensor:
        """The energy of ``atoms``, or of the same atoms at ``(..., n, 3)`` ``positions``, with its graph."""
        return self._evaluate(atoms, positions, with_gradient=False)[0]

    def energy_and_gradient(self, atoms: Atoms, positions: Any = None) -> tuple[Tensor, Tensor]:
        """In closed form, with no graph."""
        with torch.no_grad():
            energy, gradient = self._evaluate(atoms, positions, with_gradient=True)
        assert gradient is not None
        return energy, gradient

    @torch.no_grad()
    def variance(self, atoms: Atoms) -> Tensor:
        """The posterior variance of the energy. It leaves out what the features cannot represent."""
        positions = self.weights.new_tensor(atoms.positions / self.units.length)
        rows = self.learner.predict(self._features_on(atoms), positions[None])[1]
        return self.units.energy**2 * self.learner.fit.whiten(rows).square().sum()

    def potential(self, atoms: Atoms) -> "LocalPotential":
        """The model as a function of the positions of these atoms, for `sample` and `find_minimum`."""
        self._features_on(atoms)
        return LocalPotential(self, atoms)

    for_atoms = potential  # the name by which the samplers bind a model to their atoms

    def calculator(self) -> RFFCalculator:
        """An ASE calculator that uses this model."""
        return RFFCalculator(self)

    # Storage

    def get_extra_state(self) -> Any:
        return None if self._learner is None else stored.with_tensors(stored.to_tree(self._learner, self.units))

    def set_extra_state(self, state: Any) -> None:
        """`_load_from_state_dict` has done it: the weights need their size first."""

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:
        if (tree := state_dict.get(prefix + "_extra_state")) is not None:
            with bookkeeping():
                self._install(*stored.from_tree(tree, self.weights.device))
        super()._load_from_state_dict(state_dict, prefix, *arguments)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        self._bound = {}
        if self._learner is not None and self.weights.device != self.element_energies.device:
            self._learner = stored.from_tree(self.get_extra_state(), self.weights.device)[0]
            self.element_energies = self.element_energies.to(self.weights.device)
        return self

    def save(self, path: storage.PathLike) -> None:
        weights = self.weights.detach().double().cpu().numpy()
        storage.save(path, stored.FORMAT, {**stored.to_tree(self.learner, self.units), "weights": weights})

    @classmethod
    def load(cls, path: storage.PathLike, device: Device | None = None) -> Self:
        tree = storage.load(path, stored.FORMAT)
        with bookkeeping():
            model = cls.of(*stored.from_tree(tree, resolve_device(device)))
            model.weights.copy_(torch.from_numpy(tree["weights"]))
        return model


class LocalPotential(torch.nn.Module, Potential):
    """A `LocalRFFModel` on one set of atoms. It shares the model's weights."""

    def __init__(self, model: LocalRFFModel, atoms: Atoms) -> None:
        super().__init__()
        self.model = model
        self.atoms = atoms.copy()

    def forward(self, positions: Any) -> Tensor:
        return self.model(self.atoms, positions)

    def energy_and_gradient(self, positions: Any) -> tuple[Tensor, Tensor]:
        return self.model.energy_and_gradient(self.atoms, positions)

    def check_atoms(self, atoms: Atoms) -> None:
        if not np.array_equal(atoms.numbers, self.atoms.numbers):
            raise ValueError(f"the potential is for {self.atoms.symbols}, in that order, but got {atoms.symbols}")


def _examples(frames: list[Atoms], rng: np.random.Generator) -> list[Atoms]:
    """Some frames, among which is every element and every number of fixed atoms."""
    order = rng.permutation(len(frames))
    kinds = {(frozenset(frames[k].numbers), len(frames[k].constraints), frames[k].pbc.any()): k for k in order}
    return [frames[k] for k in sorted({*order[:_EXAMPLES], *kinds.values()})]


def _teach(
    learner: Learner, units: ModelUnits, frames: list[Atoms], progress: Callable[[int, int], None] | None
) -> None:
    like = learner.features.phases
    for count, atoms in enumerate(frames, 1):
        reduced = units.reduced(atoms)
        gradient = like.new_tensor(-atoms.get_forces(apply_constraint=False) / units.force)
        energy = atoms.get_potential_energy() / units.energy
        learner.observe(learner.features.on(reduced), like.new_tensor(reduced.positions), energy, gradient)
        if progress is not None:
            progress(count, len(frames))
