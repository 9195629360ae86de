"""A run at a glance: the best energy, the morphologies or the model's predictions, and the best structure."""

from typing import Any

import numpy as np
from ase import Atoms
from ase.data import covalent_radii
from ase.data.colors import jmol_colors
from ase.geometry import find_mic
from matplotlib.figure import Figure
from matplotlib.patches import Circle
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter, StrMethodFormatter
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

from funnel_bo.runs.result import SearchResult
from funnel_bo.search.terrain import energy_spread
from funnel_bo.system.system import System

_SPAN = 8  # bond energies above the best that are shown
_LOG_AXIS_FROM = 30  # the ratio of the last call to the first
_BOND = 1.22  # of the distance at which two atoms touch
_MOST_STICKS = 60  # atoms; in a larger packed cluster, bonds hide more than they show
_BETWEEN = 0.6  # of a bond's length, from its middle
_PACKED = 6  # neighbours
_TILT = Rotation.from_euler("xy", [14, 19], degrees=True).as_matrix()  # so that no atom is right behind another
_NO_ELEMENT = np.array([0.5, 0.75, 0.95])


def _with_unit(label: str, result: SearchResult) -> str:
    return f"{label} ({result.energy_unit or 'units of the potential'})"


def _span(result: SearchResult) -> float:
    bond = result.energy_scale or np.ptp(result.history[:, 1]) / _SPAN or 1.0
    return _SPAN * bond * energy_spread(len(result.atoms))


def _draw_history(axes: Any, result: SearchResult) -> None:
    calls, energies = result.history.T
    last = max(result.evaluations, calls[-1])
    axes.step([*calls, last], [*energies, result.energy], where="post")
    axes.plot(calls[-1], result.energy, "o", color="C3", label="best first reached")
    height = min(energies.max() - result.energy, _span(result))
    margin = 0.05 * (height or _span(result))
    axes.set(ylim=(result.energy - margin, result.energy + height + margin), title="Best energy")
    axes.set(xlabel="calls of the potential", ylabel=_with_unit("energy", result))
    if last > _LOG_AXIS_FROM * calls[0]:
        axes.set_xscale("log")
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 3) if last < 300 * calls[0] else (1,)))
        axes.xaxis.set_minor_formatter(NullFormatter())
    else:
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    axes.ticklabel_format(axis="y", useOffset=False)
    axes.legend(frameon=False)


def _draw_morphologies(axes: Any, result: SearchResult) -> None:
    fcc, five_fold, energies = result.morphologies[np.argsort(-result.morphologies[:, 2])].T
    gaps = energies - result.energy
    dots = axes.scatter(100 * fcc, 100 * five_fold, 22, gaps, vmin=0, vmax=_span(result), cmap="viridis")
    axes.scatter(100 * fcc[-1], 100 * five_fold[-1], 140, "none", edgecolors="C3", linewidths=1.5)
    axes.set(xlabel="fcc bonds (%)", ylabel="five-fold bonds (%)", title="Lowest of each morphology")
    axes.figure.colorbar(dots, label=_with_unit("above the best", result), extend="max")


def _draw_predictions(axes: Any, result: SearchResult) -> None:
    calls, predicted, true, doubt = result.predictions.T
    predicted = predicted - result.energy
    true = true - result.energy
    colours = {"cmap": "viridis", "vmin": 1, "vmax": result.evaluations}
    is_new = np.isfinite(doubt)
    for chosen, marker, label in ((is_new, "o", "a new basin"), (~is_new, "+", "a step down one")):
        dots = axes.scatter(true[chosen], predicted[chosen], 24, calls[chosen], marker=marker, label=label, **colours)
    # Linear near the best and logarithmic above, since early calls lie a hundred times higher than late ones.
    linear = 10 ** np.round(np.log10(0.2 * (result.energy_scale or 1)))
    ends = (min(predicted.min(), 0) * 1.3 - 0.2 * linear, 1.5 * max(predicted.max(), true.max(), linear))
    axes.plot(ends, ends, color="0.7", linewidth=0.8, zorder=0)
    for axis, set_scale in ((axes.xaxis, axes.set_xscale), (axes.yaxis, axes.set_yscale)):
        set_scale("symlog", linthresh=linear, linscale=0.7)
        axis.set_major_formatter(StrMethodFormatter("{x:g}"))
    axes.set(xlim=(-0.2 * linear, ends[1]), ylim=ends, title="The model before each call")
    axes.set(xlabel=_with_unit("true, above the best", result), ylabel=_with_unit("predicted", result))
    axes.legend(frameon=False, loc="upper left")
    axes.figure.colorbar(dots, label="call", ticks=MaxNLocator(5, integer=True))


def _radii_and_bonds(atoms: Atoms) -> tuple[np.ndarray, np.ndarray]:
    """Radii at which neighbours touch, in whatever units the positions have, and ``(k, 2)`` bonded atoms."""
    tree = KDTree(atoms.positions)
    distances, nearest = (column[:, 1] for column in tree.query(atoms.positions, 2))
    radii = covalent_radii[atoms.numbers]
    radii = radii * np.median(distances / (radii + radii[nearest]))
    pairs = tree.query_pairs(2 * _BOND * radii.max(), output_type="ndarray")
    lengths = np.linalg.norm(np.subtract(*atoms.positions[pairs.T]), axis=1)
    pairs = pairs[lengths < _BOND * radii[pairs].sum(1)]
    # Two large ions can be that near and yet be joined only through a small one between them.
    ends = atoms.positions[pairs]
    between = tree.query_ball_point(ends.mean(1), _BETWEEN * np.linalg.norm(ends[:, 0] - ends[:, 1], axis=1))
    return radii, pairs[np.array([len(near) == 2 for near in between], bool)]


def _view(positions: np.ndarray) -> np.ndarray:
    """Down the most distinct principal axis, which is the symmetry axis if there is one; but never along a chain."""
    centred = positions - positions.mean(0)
    moments, directions = np.linalg.eigh(centred.T @ centred)
    is_a_rod = moments[2] - moments[1] > moments[1] - moments[0] and moments[2] < 2 * moments[1]
    return centred @ directions[:, [0, 1, 2] if is_a_rod else [2, 1, 0]]


def _view_from_above(system: System, positions: np.ndarray) -> np.ndarray:
    """With the first new atom in the middle of the cell."""
    cell = system.template.cell
    offsets = find_mic(positions - positions[system.n_support], cell, system.continuous)[0]
    along = cell[0] / cell.lengths()[0]
    assert system.up is not None
    return offsets @ np.array([along, np.cross(system.up, along), system.up]).T


def _draw_structure(axes: Any, result: SearchResult) -> None:
    atoms = result.atoms
    radii, bonds = _radii_and_bonds(atoms)
    system = result.isomers[0].system
    view = (_view(atoms.positions) if system.up is None else _view_from_above(system, atoms.positions)) / radii.mean()
    radii = radii / radii.mean()
    if system.up is None and (len(atoms) <= _MOST_STICKS or 2 * len(bonds) < _PACKED * len(atoms)):
        view = view @ _TILT
        radii = 0.42 * radii
        for pair in bonds:
            along = np.subtract(*view[pair[::-1]])
            ends = view[pair] + np.outer(radii[pair] * [1, -1], along / np.linalg.norm(along))  # at the surfaces
            axes.plot(*ends.T[:2], color="0.35", linewidth=9 / np.ptp(view) ** 0.9, zorder=ends[:, 2].mean())
    else:
        radii = 0.94 * radii
    nearness = (view[:, 2] - view[:, 2].min()) / (np.ptp(view[:, 2]) + 1e-3)
    for atom, number in enumerate(atoms.numbers):
        colour = (jmol_colors[number] if 0 < number < len(jmol_colors) else _NO_ELEMENT) * (0.6 + 0.4 * nearness[atom])
        outline = {"edgecolor": "black", "linewidth": 0.5}
        axes.add_patch(Circle(view[atom, :2], radii[atom], facecolor=colour, zorder=view[atom, 2], **outline))
    name = atoms.get_chemical_formula() if atoms.numbers.any() else f"{len(atoms)} atoms"
    caveat = "" if result.converged else ", not converged"
    axes.set(aspect="equal", title=f"{name}: {result.energy:.9g} {result.energy_unit}".strip() + caveat)
    axes.autoscale()
    axes.set_axis_off()


def draw(result: SearchResult) -> Figure:
    """A panel that would have nothing to show is left out."""
    panels = [_draw_structure]
    if len(np.unique(result.morphologies[:, :2], axis=0)) > 2:
        panels.insert(0, _draw_morphologies)
    if len(result.predictions) > 1:
        panels.insert(0, _draw_predictions)
    if len(result.history) > 1 or result.evaluations > result.history[0, 0]:
        panels.insert(0, _draw_history)
    figure = Figure(figsize=(4 * len(panels), 3.7), layout="constrained")
    for panel, axes in zip(panels, figure.subplots(1, len(panels), squeeze=False)[0], strict=True):
        panel(axes, result)
    return figure
