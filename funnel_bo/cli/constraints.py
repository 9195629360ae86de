"""Linear constraints on a table's columns, as typed: ``fcc <= 0.3``, ``0.1 <= fcc + 2*hcp <= 60%``."""

import re
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from funnel_bo.cli.sheet import column_key

_NUMBER = r"(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
# Tables hold rounded numbers, such as 0.3333 for a third.
_ROUNDING = 1e-4


@dataclass(frozen=True)
class Constraints:
    """``matrix @ row >= least``."""

    matrix: np.ndarray  # (k, d)
    least: np.ndarray  # (k,)

    @staticmethod
    def parse(texts: list[str], names: list[str]) -> "Constraints":
        rows = []
        for text in texts:
            parts = re.split(r"(<=|>=|==|<|>|=)", text)
            if len(parts) == 1:
                raise ValueError(f"the constraint {text!r} needs <=, >= or =, as in '{names[0]} <= 0.3'")
            sides = [_linear(side, names, text) for side in parts[::2]]
            for (left, right), relation in zip(pairwise(sides), parts[1::2], strict=True):
                if not (left - right)[:-1].any():
                    raise ValueError(f"the constraint {text!r} compares no column")
                rows += [sign * (left - right) for sign, other in ((1, "<"), (-1, ">")) if other not in relation]
        table = np.reshape(rows, (-1, len(names) + 1))
        return Constraints(table[:, :-1], -table[:, -1])

    def hold_for(self, rows: np.ndarray, are_compositions: bool) -> np.ndarray:
        if are_compositions:
            rows = rows / rows.sum(1, keepdims=True)
            margin = _ROUNDING * np.abs(self.matrix).max(1)
        else:
            margin = 1e-12 * np.abs(rows) @ np.abs(self.matrix).T
        return np.asarray((rows @ self.matrix.T >= self.least - margin).all(1))


def _linear(side: str, names: list[str], text: str) -> np.ndarray:
    """A coefficient for each column, and then the constant."""
    spellings = {column_key(name): index for index, name in enumerate(names)}
    spellings |= {name.casefold(): index for index, name in enumerate(names)}
    column = "|".join(map(re.escape, sorted(spellings, key=len, reverse=True)))
    term = re.compile(rf"\s*([-+]?)\s*(?:(?:({_NUMBER})\s*\*?\s*)??({column})|({_NUMBER})\s*(%?))\s*(?=[-+]|$)")
    values = np.zeros(len(names) + 1)
    side = side.casefold()
    position = 0
    while position < len(side) or not position:
        if not (found := term.match(side, position)):
            raise ValueError(
                f"cannot read {side[position:].strip()!r} in the constraint {text!r}; write sums of numbers and of "
                f"the columns {', '.join(names)}, as in '{names[0]} + 2*{names[-1]} <= 0.5'"
            )
        sign, factor, name, constant, percent = found.groups()
        size = float(factor or 1) if name else float(constant) / (100 if percent else 1)
        values[spellings[name] if name else -1] += -size if sign == "-" else size
        position = found.end()
    return values
