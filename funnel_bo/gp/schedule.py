"""When to fit again: after a geometric growth of the data, so that fitting costs O(n^2) an observation."""

from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np

from funnel_bo.gp.hyperparameters import NAMES

_GROWTH = 1.2
# Once a fit sees only a sample of the sites, the next one learns little more.
_GROWTH_WHEN_SAMPLED = 1.5


def sites_to_fit(width: int) -> int:
    """The most sites that a scheduled fit uses."""
    return min(max(16 * width, 256), 512)


@dataclass(frozen=True, eq=False)
class Schedule:
    """On the host, with one row for each model."""

    free: np.ndarray  # (n_models, 3); whether the length scale, amplitude and noise come from the data
    changes: np.ndarray  # (n_models,); how often a site was added or altered
    next_sites: np.ndarray  # (n_models,); a fit is due at this many sites,
    next_changes: np.ndarray  # or at this many changes

    @staticmethod
    def start(n_models: int, free: Collection[str]) -> "Schedule":
        return Schedule(np.tile([name in free for name in NAMES], (n_models, 1)), *np.zeros((3, n_models)))

    def restarted(self) -> "Schedule":
        return Schedule(self.free, *np.zeros((3, len(self.free))))

    def with_free(self, name: str, is_free: bool) -> "Schedule":
        free = self.free.copy()
        free[:, NAMES.index(name)] = is_free
        return replace(self, free=free)

    def due(self, sites: np.ndarray) -> np.ndarray:
        return self.free.any(1) & ((sites >= self.next_sites) | (self.changes >= self.next_changes))

    def after_fitting(self, fitted: np.ndarray, sites: np.ndarray, width: int) -> "Schedule":
        growth = np.where(sites > sites_to_fit(width), _GROWTH_WHEN_SAMPLED, _GROWTH)
        return replace(
            self,
            next_sites=np.where(fitted, growth * sites, self.next_sites),
            next_changes=np.where(fitted, growth * self.changes, self.next_changes),
        )

    def members(self, index: np.ndarray | list[int]) -> "Schedule":
        return Schedule(*(column[index] for column in vars(self).values()))

    def with_members(self, index: np.ndarray, others: "Schedule") -> "Schedule":
        columns = {name: column.copy() for name, column in vars(self).items()}
        for name, column in columns.items():
            column[index] = getattr(others, name)
        return Schedule(**columns)
