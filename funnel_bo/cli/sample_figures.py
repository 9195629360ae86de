"""The trace of chains at one temperature, and the curves of a ladder."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from torch import Tensor

from funnel_bo._support.storage import save_figure
from funnel_bo.cli.heat_curve import HeatCurve
from funnel_bo.cli.sample_inputs import Temperatures

_COLOURS = {"icosahedral": "#e69f00", "decahedral": "#009e73", "close_packed": "#0072b2", "disordered": "#cccccc"}


def draw_trace(path: Path, energy: Tensor) -> None:
    above = (energy - energy.min()).cpu().numpy()
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    trace, histogram = figure.subplots(1, 2, sharey=True, width_ratios=[4, 1])
    trace.plot(above[:, :4], linewidth=0.5, alpha=0.7)
    trace.plot(above.mean(1), color="black", linewidth=1, label=f"mean of {above.shape[1]} chains")
    trace.set(xlabel="sample", ylabel="energy above the lowest", title="The first chains after warm-up")
    trace.legend(frameon=False, loc="upper right")
    histogram.hist(above.ravel(), 50, orientation="horizontal", color="grey")
    histogram.set(xlabel="samples", title="All chains")
    save_figure(figure, path)


def draw_curves(path: Path, curve: HeatCurve, rungs: np.ndarray, temperatures: Temperatures) -> None:
    n_panels = 3 if curve.shares else 2
    figure = Figure(figsize=(4 * n_panels, 3.8), layout="constrained")
    heat, energy, *rest = panels = figure.subplots(1, n_panels)
    x = temperatures.shown(curve.kT)
    error = 2 * curve.heat_capacity_error
    heat.plot(x, curve.heat_capacity, color="black")
    band = curve.heat_capacity - error, curve.heat_capacity + error
    heat.fill_between(x, *band, color="grey", alpha=0.3, linewidth=0, label="two standard errors")
    heat.plot(temperatures.shown(rungs), 0 * rungs, "|", color="black", markersize=10, label="rungs")
    heat.set(title="Configurational heat capacity", ylabel="$C / k_B$", ylim=(0, None))
    heat.legend(frameon=False, loc="lower right", borderaxespad=1.2)
    energy.plot(x, curve.mean_energy, color="black")
    energy.set(title="Mean potential energy")
    energy.ticklabel_format(useOffset=False)
    for shares in rest:
        labels = [name.replace("_", "-") for name in curve.shares]
        colours = [_COLOURS[name] for name in curve.shares]
        shares.stackplot(x, *(100 * share for share in curve.shares.values()), labels=labels, colors=colours)
        shares.set(title="Morphology", ylabel="share of the ensemble (%)", ylim=(0, 100))
        shares.legend(loc="upper right")
    for panel in panels:
        panel.set(xlabel="temperature (K)" if temperatures.in_kelvin else "kT", xlim=(x[0], x[-1]))
    save_figure(figure, path)
