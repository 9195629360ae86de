"""The figure of a study: losses in order, the learning curves, and the loss against each parameter."""

import math
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter
from optuna import Study
from optuna.trial import FrozenTrial, TrialState

from funnel_bo.tuning.spellings import is_number

_COLUMNS = 3
_MOST_PANELS = 18
_MOST_TICKS = 6
_STYLES: dict[TrialState, dict[str, Any]] = {
    TrialState.COMPLETE: {"color": "tab:blue", "marker": "o", "label": "complete"},
    # The marker points down, since the trial might have gone lower.
    TrialState.PRUNED: {"color": "grey", "marker": "v", "fillstyle": "none", "label": "loss when stopped"},
}


def _plain(text: object) -> str:
    return str(text).replace("$", r"\$")


def _scatter(axes: Any, trials: list[FrozenTrial], best: FrozenTrial, x: dict[int, Any]) -> None:
    for state, style in _STYLES.items():
        if these := [trial for trial in trials if trial.state == state]:
            axes.plot([x[trial.number] for trial in these], [trial.value for trial in these], ls="", ms=4, **style)
    axes.plot([x[best.number]], [best.value], "*", color="tab:red", ms=12, label="best")


def _label_log_axis(axis: Any) -> None:
    """A few plain numbers. Matplotlib labels a short log axis at its minor ticks, as powers that overlap."""
    low, high = axis.get_view_interval()
    decades = [LogLocator(10.0**stride, numticks=1000) for stride in (1, max(math.ceil(math.log10(high / low) / 5), 1))]
    for locator in *decades, LogLocator(subs=(1, 2, 5)), LogLocator(subs=(1, 3)), MaxNLocator(_MOST_TICKS - 2):
        ticks = [tick for tick in locator.tick_values(low, high) if low <= tick <= high]
        if 3 <= len(ticks) <= _MOST_TICKS:
            break
    axis.set_ticks(ticks)
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axis.set_minor_formatter(NullFormatter())


def _draw_curves(axes: Any, trials: list[FrozenTrial], best: FrozenTrial) -> None:
    for trial in [*trials, best]:
        style = _STYLES[trial.state] | {"label": None} | ({"color": "tab:red"} if trial is best else {})
        steps = sorted(trial.intermediate_values)
        losses = [trial.intermediate_values[step] for step in steps]
        is_cut = trial.state == TrialState.PRUNED and bool(steps)
        axes.plot(steps, losses, linewidth=0.9, ms=4, markevery=[-1] if is_cut else [], **style)
    axes.xaxis.get_major_locator().set_params(integer=True)
    axes.set_xlabel("step, over all folds")


def _draw_parameter(axes: Any, name: str, trials: list[FrozenTrial], best: FrozenTrial) -> None:
    distribution = best.distributions[name]
    x = {trial.number: trial.params[name] for trial in trials}
    if choices := getattr(distribution, "choices", None):
        order = sorted(choices) if all(map(is_number, choices)) else list(choices)
        x = {number: order.index(value) for number, value in x.items()}
        axes.set_xticks(range(len(order)), map(_plain, order), rotation=45 if len(str(order)) > 40 else 0)
        axes.set_xlim(-0.5, len(order) - 0.5)
    _scatter(axes, trials, best, x)
    if getattr(distribution, "log", False):
        axes.set_xscale("log")
        _label_log_axis(axes.xaxis)
    elif isinstance(best.params[name], int) and not choices:
        axes.xaxis.get_major_locator().set_params(integer=True)
    axes.set_xlabel(_plain(name))


def draw_trials(study: Study) -> Figure:
    # From a shared database, a trial can arrive with its value but still marked as running.
    best = study.best_trial
    trials = [t for t in study.get_trials(states=tuple(_STYLES)) if t.value is not None]
    n_panels = min(1 + bool(best.intermediate_values) + len(best.params), _MOST_PANELS)
    columns = min(n_panels, _COLUMNS)
    rows = math.ceil(n_panels / _COLUMNS)
    figure = Figure(figsize=(3.6 * columns, 2.9 * rows), layout="constrained")
    grid = figure.subplots(rows, columns, sharey=True, squeeze=False)
    panels = list(grid.flat)
    first = panels.pop(0)
    _scatter(first, trials, best, {trial.number: trial.number for trial in trials})
    first.set_xlabel("trial")
    first.xaxis.get_major_locator().set_params(integer=True)
    first.legend(fontsize="small")
    if best.intermediate_values:
        _draw_curves(panels.pop(0), trials, best)
    for name in list(best.params)[: len(panels)]:
        _draw_parameter(panels.pop(0), name, trials, best)
    for unused in panels:
        unused.remove()
    losses = np.array([trial.value for trial in trials])
    if losses.min() > 0 and losses.max() > 10 * losses.min():
        first.set_yscale("log")
        _label_log_axis(first.yaxis)
    for axes in grid[:, 0]:
        axes.set_ylabel("loss")
    return figure
