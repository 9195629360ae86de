"""The posterior's mean and standard deviation on the two principal axes of the kernel's embedding."""

from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure

from funnel_bo._support.storage import save_figure
from funnel_bo.surrogate.model import FunnelModel
from funnel_bo.surrogate.suggestion import Suggestions


def _axis_label(direction: np.ndarray, names: list[str]) -> str:
    return f"more {names[direction.argmin()]}  \u2190    \u2192  more {names[direction.argmax()]}"


def draw_posterior(
    path: Path, model: FunnelModel, picks: Suggestions, names: list[str], quantity: str, sign: int
) -> None:
    """The model is of ``sign`` times the quantity."""
    shown = (picks.explored[:3000], model.train_inputs[0].numpy(), picks.descriptors)
    mean, std = (part.numpy() for part in model.predict(shown[0]))
    embedded = [model.snapshot().embed(torch.from_numpy(points)).numpy() for points in shown]
    # A second, empty axis lets a one-column descriptor be drawn the same way.
    embedded = [np.pad(points, ((0, 0), (0, int(len(names) == 1)))) for points in embedded]
    directions = np.linalg.eigh(np.cov(np.vstack(embedded[:2]).T))[1][:, :-3:-1]
    explored, observed, suggested = (points @ directions for points in embedded)
    labels = [_axis_label(direction, [*names, ""]) for direction in directions.T]

    figure = Figure(figsize=(11, 4.6), layout="constrained")
    # Where morphologies overlap in the projection, the lowest mean and the largest doubt are on top.
    panels = (("Posterior mean", sign * mean, -mean, "viridis"), ("Standard deviation", std, std, "magma"))
    for axes, (title, values, depth, colours) in zip(figure.subplots(1, 2), panels, strict=True):
        order = np.argsort(depth)
        dots = axes.scatter(*explored[order].T, 26, values[order], cmap=colours, linewidths=0)
        figure.colorbar(dots).set_label(quantity, parse_math=False)
        axes.scatter(*observed.T, 12, "white", edgecolors="black", linewidths=0.5, label="landings")
        axes.scatter(*suggested.T, 150, "red", marker="*", edgecolors="white", linewidths=0.6, label="suggested")
        axes.set(title=title, xticks=[], yticks=[])
        axes.set_xlabel(labels[0], parse_math=False)
        axes.set_ylabel(labels[1], parse_math=False)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)
    save_figure(figure, path)
