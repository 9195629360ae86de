"""A run at a glance: the best energy against calls, the morphologies met, and the best structure."""

from typing import Any

import numpy as np
from ase.data import covalent_radii
from ase.data.colors import jmol_colors
from matplotlib.figure import Figure
from matplotlib.patches import Circle

from funnel_bo.runs.result import SearchResult
from funnel_bo.search.terrain import energy_spread


def _draw_history(axes: Any, result: SearchResult, span: float) -> None:
    calls, energies = result.history.T
    axes.step([*calls, max(result.evaluations, calls[-1])], [*energies, result.energy], where="post")
    axes.plot(result.isomers[0].first_call, result.energy, "o", color="C3", label="best first reached")
    top = min(energies.max(), result.energy + span)
    margin = 0.05 * (top - result.energy) or 0.05 * span
    axes.set(xscale="log", ylim=(result.energy - margin, top + margin), title="Best energy")
    axes.set(xlabel="calls of the potential", ylabel="energy")
    axes.ticklabel_format(axis="y", useOffset=False)
    axes.legend(frameon=False)


def _draw_morphologies(axes: Any, result: SearchResult, span: float) -> None:
    fcc, five_fold, energies = result.morphologies[np.argsort(-result.morphologies[:, 2])].T
    dots = axes.scatter(100 * fcc, 100 * five_fold, 22, energies - result.energy, vmin=0, vmax=span, cmap="viridis")
    axes.scatter(100 * fcc[-1], 100 * five_fold[-1], 140, "none", edgecolors="C3", linewidths=1.5)
    axes.set(xlabel="fcc bonds (%)", ylabel="five-fold bonds (%)", title="Lowest of each morphology")
    axes.figure.colorbar(dots, label="energy above the best", extend="max")


def _draw_structure(axes: Any, result: SearchResult) -> None:
    atoms = result.atoms
    centred = (atoms.positions - atoms.positions.mean(0)) / result.length_scale
    moments, directions = np.linalg.eigh(centred.T @ centred)
    # Look down the most distinct principal axis, which is the symmetry axis if there is one.
    view = centred @ directions[:, [1, 2, 0] if moments[1] - moments[0] > moments[2] - moments[1] else [0, 1, 2]]
    radii = 0.47 * covalent_radii[atoms.numbers] / covalent_radii[atoms.numbers].mean()
    nearness = (view[:, 2] - view[:, 2].min()) / (np.ptp(view[:, 2]) + 1e-3)
    for atom in np.argsort(nearness):
        colour = jmol_colors[atoms.numbers[atom]] if atoms.numbers[atom] else np.array([0.5, 0.75, 0.95])
        shaded = colour * (0.5 + 0.5 * nearness[atom])
        axes.add_patch(Circle(view[atom, :2], radii[atom], facecolor=shaded, edgecolor="black", linewidth=0.5))
    name = atoms.get_chemical_formula() if atoms.numbers.any() else f"{len(atoms)} atoms"
    axes.set(aspect="equal", title=f"{name}, {result.energy:.9g}")
    axes.autoscale()
    axes.set_axis_off()


def draw(result: SearchResult) -> Figure:
    figure = Figure(figsize=(12, 3.7), layout="constrained")
    history, morphologies, structure = figure.subplots(1, 3, width_ratios=[1, 1, 0.85])
    span = 8 * result.energy_scale * energy_spread(len(result.atoms))
    _draw_history(history, result, span)
    _draw_morphologies(morphologies, result, span)
    _draw_structure(structure, result)
    return figure
