"""A fitted model's predictions against the frames that were held out."""

from pathlib import Path

from matplotlib.figure import Figure

from funnel_bo._support.storage import save_figure
from funnel_bo.rff.choice import Comparison


def draw_parity(path: Path, panels: dict[str, Comparison]) -> None:
    figure = Figure(figsize=(9, 5.6), layout="constrained")
    grid = figure.subplots(2, 2, sharex="col", height_ratios=[2, 1])
    for (top, bottom), (name, panel) in zip(grid.T, panels.items(), strict=True):
        shift, unit = (panel.truth.min(), "eV above the lowest") if name == "energy" else (0, "eV/\u00c5")
        x, y = ((values - shift).flatten() for values in (panel.truth, panel.predicted))
        top.axline((0, 0), slope=1, color="grey", linewidth=0.8)
        top.plot(x, y, ".", markersize=3)
        top.set(title=f"Held-out {name}", ylabel=f"model ({unit})")
        bottom.axhline(0, color="grey", linewidth=0.8)
        bottom.plot(x, 1e3 * (y - x), ".", markersize=2)
        bottom.set(xlabel=f"reference ({unit})", ylabel=f"error (m{unit.split()[0]})")
    save_figure(figure, path)
