"""The curves that trials share."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np


@dataclass(eq=False)
class Curve:
    steps: list[float] = field(default_factory=list)
    values: list[float] = field(default_factory=list)
    finished: bool = False

    def to_json(self) -> dict[str, Any]:
        values = [value if math.isfinite(value) else str(value) for value in self.values]  # JSON has no NaN
        return {"steps": list(self.steps), "values": values, "finished": self.finished}

    @staticmethod
    def from_json(record: dict[str, Any]) -> "Curve":
        return Curve(list(record["steps"]), [float(value) for value in record["values"]], record["finished"])


@dataclass
class History:
    curves: list[Curve] = field(default_factory=list)

    def finished(self, but: Curve) -> list[Curve]:
        return [curve for curve in self.curves if curve.finished and curve is not but]

    def best(self, but: Curve) -> Curve | None:
        """The finished curve that ended highest."""
        sound = (curve for curve in self.finished(but) if math.isfinite(curve.values[-1]))
        return max(sound, key=lambda curve: curve.values[-1], default=None)

    def values_at(self, step: float, but: Curve) -> np.ndarray:
        """The finite values of the curves that reached this step."""
        reached = (curve for curve in self.curves if curve is not but and curve.steps[0] <= step <= curve.steps[-1])
        values = np.array([np.interp(step, curve.steps, curve.values[: len(curve.steps)]) for curve in reached])
        return values[np.isfinite(values)]
