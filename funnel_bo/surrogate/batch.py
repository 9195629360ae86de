"""FunnelModelBatch: one independent model per replica, updated and queried together."""

import math
import operator
from dataclasses import replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from funnel_bo._support import checks, storage
from funnel_bo._support.tensors import Device, as_array, as_float64, bookkeeping, mask_of, moved, resolve_device
from funnel_bo.acquisition.greedy import MAX_BATCH, Choices
from funnel_bo.acquisition.minima import MAX_SAMPLES
from funnel_bo.acquisition.selection import BATCH_POLICIES, Selection
from funnel_bo.acquisition.table import Table, distinct_rows
from funnel_bo.gp.batch_face import BatchedGP
from funnel_bo.gp.compression import FunnelCompression
from funnel_bo.gp.contents import Contents, from_version_1
from funnel_bo.gp.hyperparameters import (
    NAMES,
    AnyHyperparameters,
    Hyperparameters,
    MemberHyperparameters,
    checked_scale,
    is_array,
)
from funnel_bo.gp.posterior import Posterior
from funnel_bo.surrogate.model import FunnelModel
from funnel_bo.surrogate.scoring import Scoring
from funnel_bo.surrogate.training_data import TrainingData

MAX_MODELS = 100_000

_FORMAT = storage.Format("FunnelModelBatch", (from_version_1,))


class FunnelModelBatch(Scoring):
    """``n_models`` models, each with its own observations, prior mean and fitted hyperparameters.

    Queries take an ``(m, d)`` table for all or ``(n_models, m, d)``, and return ``(n_models, m)``.
    """

    def __init__(
        self,
        n_models: int,
        length_scale: Any = None,
        amplitude: Any = None,
        noise: Any = None,
        *,
        metric: str = "hellinger",
        repeats: str = "lowest",
        device: Device | None = None,
    ) -> None:
        shape = (checks.integer("n_models", n_models, 1, MAX_MODELS),)
        self._start(metric, repeats, (length_scale, amplitude, noise), shape, device)

    @classmethod
    def new_euclidean(cls, n_models: int, *hyperparameters: Any, **options: Any) -> Self:
        return cls(n_models, *hyperparameters, metric="euclidean", **options)

    def __len__(self) -> int:
        return len(self._schedule.free)

    @property
    def counts(self) -> Tensor:
        """``(n_models,)`` numbers of observations."""
        return self._posterior.counts.clone()

    @property
    def is_empty(self) -> Tensor:
        return self._posterior.counts == 0

    @property
    def incumbent(self) -> Tensor:
        """``(n_models,)`` lowest energies; infinite for a model with none."""
        return self._posterior.incumbent.squeeze(-1).clone()

    def to(self, device: Device) -> Self:
        self._move(resolve_device(device))
        return self

    def as_botorch(self) -> BatchedGP:
        """These models as one BoTorch model of batch shape ``(n_models,)``, which follows later changes."""
        return BatchedGP(self)

    # Hyperparameters: one number while all members share it, and otherwise a tensor with a row for each.

    def _get(self, name: str) -> Any:
        settings = self.hyperparameters
        if isinstance(settings, Hyperparameters):
            return super()._get(name)
        values = getattr(settings, name)
        if not self._schedule.free[:, NAMES.index(name)].any() and (values == values[0, 0]).all():
            return values[0, 0].item()
        return values.clone() if name == "length_scale" else values[:, 0].clone()

    def _changed(self, settings: Any, changes: dict[str, Any], device: torch.device) -> AnyHyperparameters:
        for name, value in changes.items():
            settings = self._with_value(settings, name, value, device)
        return settings

    def _with_value(
        self, settings: AnyHyperparameters, name: str, value: Any, device: torch.device
    ) -> AnyHyperparameters:
        is_length = name == "length_scale"
        values = as_array(name, value) if is_array(value) else None
        if values is None or (is_length and values.ndim == 1):
            if isinstance(settings, Hyperparameters):
                return replace(settings, **{name: value})
            column = getattr(Hyperparameters(**{name: value}).for_each(len(self), device), name)
        else:
            if len(values) != len(self) or values.ndim != 1 + is_length:
                wanted = f"(d,), ({len(self)}, 1) or ({len(self)}, d)" if is_length else f"({len(self)},)"
                raise ValueError(f"{name} must be one number or have shape {wanted}, got {list(values.shape)}")
            for extreme in (values.min(), values.max()):
                (checks.finite if name == "prior_mean" else checked_scale)(name, extreme)
            column = moved(torch.from_numpy(values.reshape(len(self), -1).copy()), device)
        return replace(settings.for_each(len(self), device), **{name: column})

    # Members

    def _member(self, index: Any) -> int:
        number = operator.index(index)
        if not -len(self) <= number < len(self):
            raise IndexError(f"member {number} is out of range for {len(self)} models")
        return number % len(self)

    def _members(self, members: Any) -> np.ndarray:
        try:
            return np.flatnonzero(mask_of(members, len(self)))
        except ValueError:
            raise ValueError(f"members must be {len(self)} booleans or indices below that, got {members!r}") from None

    def __getitem__(self, index: int) -> FunnelModel:
        """An independent copy of one member."""
        model = FunnelModel(metric=self.metric, repeats=self.repeats, device=self.device)
        with self._lock:
            model._fill(self._contents().members([self._member(index)]), self.version)
        return model

    def __setitem__(self, members: Any, model: FunnelModel) -> None:
        """Replace one member, or each of several, by a copy of a model with its hyperparameters."""
        if not isinstance(model, FunnelModel):
            raise TypeError(f"a member can be replaced only by a FunnelModel, got {type(model).__name__}")
        if (model.metric, model.repeats) != (self.metric, self.repeats):
            raise ValueError(
                f"the model has metric={model.metric!r} and repeats={model.repeats!r}, but the batch has "
                f"{self.metric!r} and {self.repeats!r}"
            )
        index = self._members(members)
        self._replace(index, model._contents().to(self.device).members([0] * len(index)))

    def reset(self, members: Any = None) -> None:
        """Empty some members (an index, indices or booleans), or all. Their given hyperparameters stay."""
        index = np.arange(len(self)) if members is None else self._members(members)
        with self._lock:
            old = self._contents().members(index.tolist())
            defaults = Hyperparameters().for_each(len(index), self.device)
            free = moved(torch.from_numpy(old.schedule.free), self.device).split(1, -1)
            columns = (
                getattr(defaults, name).where(mark, getattr(old.settings, name))
                for name, mark in zip(NAMES, free, strict=True)
            )
            power = defaults.power.where(free[0], old.settings.power)
            settings = replace(old.settings, **dict(zip(NAMES, columns, strict=True)), power=power)
            self._replace(index, Contents(old.seen.sliced(slice(0)), settings, old.schedule.restarted()))

    def _replace(self, index: np.ndarray, new: Contents) -> None:
        if not len(index):
            return
        with self._lock, bookkeeping():
            posterior = self.snapshot()
            rows = moved(torch.from_numpy(index), self.device)
            widths = {posterior.width, new.seen.descriptors.shape[-1]} - {0}
            widths |= {posterior.hyperparameters.n_lengths, new.settings.n_lengths} - {1}
            if len(widths) > 1:
                raise ValueError(f"the model and the batch must have descriptors of one width, got {sorted(widths)}")
            each: MemberHyperparameters = posterior.hyperparameters.for_each(len(self), self.device)
            settings = each.with_members(rows, new.settings).shared_if_equal()
            replaced = posterior.with_members(rows, new.seen, settings)
            self._schedule = self._schedule.with_members(index, new.schedule)
            self._publish(replaced)

    def observe(self, x: Any, y: Any, mask: Any = None, noise: Any = None) -> None:
        """Give each model one row, ``(n_models, d)`` and ``(n_models,)``, or k: ``(n_models, k, d)`` and
        ``(n_models, k)``. Rows are skipped where ``mask`` is false. ``mask`` and ``noise`` are shaped like ``y``."""
        descriptors = as_float64("x", x)
        energies = as_float64("y", y)
        if energies.ndim not in (1, 2) or len(energies) != len(self) or descriptors.shape[:-1] != energies.shape:
            n = len(self)
            raise ValueError(
                f"x and y must have shapes ({n}, d) and ({n},), or ({n}, k, d) and ({n}, k); "
                f"got {list(descriptors.shape)} and {list(energies.shape)}"
            )
        if mask is not None:
            wanted = moved(as_float64("mask", mask), energies.device)
            if wanted.shape != energies.shape:
                raise ValueError(f"mask must have y's shape {list(energies.shape)}, got {list(wanted.shape)}")
            energies = energies.where(wanted != 0, torch.nan)
        known = self._known_noise(noise, energies)
        if energies.ndim == 1:
            descriptors = descriptors.unsqueeze(1)
            energies = energies.unsqueeze(1)
        self._observe(descriptors, energies, None if known is None else known.reshape(energies.shape))

    def compress(self, maximum_rank: int) -> list[FunnelCompression]:
        """`FunnelModel.compress` for each member."""
        return self._compress(maximum_rank)

    # Choosing

    @torch.no_grad()
    def select(
        self,
        table: Any,
        q: int = 1,
        policy: str = "thompson",
        *,
        unique: bool = True,
        pending: Any = None,
        minima: Any = None,
        n_minima: int = 16,
        seed: int | None = None,
    ) -> Tensor:
        """``(n_models, q)`` rows of an ``(m, d)`` or ``(n_models, m, d)`` table, each model picking greedily.

        ``pending`` is work under way, shaped like a table. ``gibbon`` and ``mes`` draw ``n_minima`` minima over the
        table unless ``minima`` are given. Rows that are not finite are never picked.
        """
        posterior = self.snapshot()
        points = self._points(table, posterior).detach()
        usable = points.isfinite().all(-1).expand(len(self), -1)
        fewest = int(usable.sum(-1).min())
        if fewest == 0:
            raise ValueError("table has no finite row")
        if fewest < points.shape[-2]:  # a repeat of a usable row changes no minimum
            stand_in = points.expand(len(self), -1, -1)[
                torch.arange(len(self), device=self.device), usable.byte().argmax(-1)
            ]
            points = points.where(usable.unsqueeze(-1), stand_in.unsqueeze(-2))
        selection = Selection(
            checks.one_of("policy", policy, BATCH_POLICIES),
            checks.integer("q", q, 1, min(fewest, MAX_BATCH) if unique else MAX_BATCH),
            posterior.version if seed is None else checks.integer("seed", seed),
            checks.integer("n_minima", n_minima, 1, MAX_SAMPLES),
            None if minima is None else self._minima(minima).expand(len(self), -1),
        )
        rows = torch.arange(points.shape[-2], device=self.device)
        choices = Choices(rows, rows, points.new_zeros(usable.shape).where(usable, math.inf), 1 if unique else math.inf)
        if pending is not None and len(pending):
            under_way = self._points(pending, posterior).detach()
            if not under_way.isfinite().all():
                raise ValueError("pending must be finite")
            points = torch.cat([part.expand(len(self), -1, -1) for part in (points, under_way)], -2)
        return selection.pick(posterior, points, choices, points.shape[-2] - len(rows))

    def _gibbon_rows(self, posterior: Posterior, table: Table, q: int, cap: int | None, n_minima: int) -> Tensor:
        distinct, rows = (
            moved(part, self.device) for part in distinct_rows(torch.from_numpy(table.descriptors), posterior.kernel)
        )
        families, numbers = table.families
        taken = distinct.new_zeros(len(self), len(numbers))
        choices = Choices(rows, moved(torch.from_numpy(families), self.device), taken, cap or math.inf)
        return Selection("gibbon", q, posterior.version, n_minima).pick(posterior, distinct, choices, 0)

    def save(self, path: storage.PathLike) -> None:
        storage.save(path, _FORMAT, self._tree())

    @classmethod
    def load(cls, path: storage.PathLike, device: Device | None = None) -> Self:
        tree = storage.load(path, _FORMAT)
        models = cls(len(tree["energies"]), metric=tree["metric"], repeats=tree["repeats"], device=device)
        models._fill(Contents.from_tree(tree), tree["version"])
        return models


def from_batched_data(
    length_scale: Any = None,
    amplitude: Any = None,
    noise: Any = None,
    input_transform: Any = None,
    *,
    metric: str | None = None,
    repeats: str | None = None,
    device: Device | None = None,
    train_X: Any,
    train_Y: Any = None,
    train_Yvar: Any = None,
) -> BatchedGP:
    """What `FunnelModel` builds from data with a leading axis, such as the folds of a cross-validation."""
    data = TrainingData.read(train_X, train_Y, train_Yvar, input_transform, metric)
    assert data is not None
    options = {"metric": data.metric, "repeats": repeats or "mean", "device": device or data.descriptors.device}
    models = FunnelModelBatch(len(data.energies), data.in_raw_units(length_scale), amplitude, noise, **options)  # type: ignore[arg-type]
    models.observe(data.descriptors, data.energies, noise=data.noise)
    return models.as_botorch()
