"""Each isomer's level under the first potential, joined to its level under the second."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure

from funnel_bo.runs.result import SearchResult

_LABEL_GAP = 0.04  # of the axis; a label that would be nearer to the one below is left out


def _draw_levels(axes: Any, gaps: np.ndarray, labels: list[str], side: int) -> np.ndarray:
    """At the left for ``side`` -1 and the right for 1, on the side's own scale. Returns heights from 0 to 1."""
    top = gaps.max() or 1.0
    axes.set_ylim(-0.05 * top, 1.05 * top)
    axes.hlines(gaps, 0.5 * side, 0.72 * side, color="black", linewidth=1)
    labelled = -np.inf
    for gap, label in zip(gaps, labels, strict=True):
        if gap - labelled > _LABEL_GAP * top:
            axes.text(0.74 * side, gap, label, fontsize=8, va="center", ha="left" if side > 0 else "right")
            labelled = gap
    return gaps / top


def draw(earlier_energies: list[float], earlier_summary: dict[str, Any], result: SearchResult) -> Figure:
    figure = Figure(figsize=(6.5, 4.8), layout="constrained")
    before = figure.subplots()
    after = before.twinx()
    old = np.array(earlier_energies) - earlier_energies[0]
    new = np.array([isomer.energy - result.energy for isomer in result.isomers])
    heights = _draw_levels(before, old, [str(rank + 1) for rank in range(len(old))], -1)
    labels = [f"{rank}  {isomer.point_group or ''}" for rank, isomer in enumerate(result.isomers, 1)]
    _draw_levels(after, new, labels, 1)
    for isomer, gap in zip(result.isomers, new, strict=True):
        style: dict[str, Any] = (
            {"color": "C3", "zorder": 3} if isomer is result.isomers[0] else {"color": "C0", "alpha": 0.6}
        )
        for origin in isomer.origins:
            after.plot([-0.5, 0.5], [heights[origin - 1] * (new.max() or 1.0), gap], linewidth=1, **style)
    names = [str(name).partition("(")[0] for name in (earlier_summary.get("potential", "first run"), result.potential)]
    before.set(xlim=(-1, 1), title="The isomers, ranked again", ylabel="above the first run's best (its units)")
    before.set_xticks([-0.61, 0.61], names, parse_math=False)
    after.set_ylabel(f"above the best ({result.energy_unit or 'units of the potential'})")
    return figure
