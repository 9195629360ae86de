"""A scan at a glance: the energy along the series, and the measure that shows its special compositions."""

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from funnel_bo.runs.scan.result import ScanResult

_MOST_LABELS = 8


def draw(result: ScanResult) -> Figure:
    series = result.series
    unit = result.energy_unit or "units of the potential"
    counts = np.array([point.count for point in result.points])
    name, values = result.measure
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    left, right = figure.subplots(1, 2)
    if result.has_support or series.is_exchange or not counts.all():
        left.plot(counts, [point.energy for point in result.points], "o-", markersize=4)
        left.set(ylabel=f"energy ({unit})")
    else:
        left.plot(counts, [point.energy / len(point.atoms) for point in result.points], "o-", markersize=4)
        left.set(ylabel=f"energy per atom ({unit})")
    left.set(title="Lowest found")
    left.ticklabel_format(axis="y", useOffset=False)
    right.axhline(0, color="0.7", linewidth=0.8)
    right.plot(counts, values, "o-", markersize=4)
    right.set(ylabel=f"{name.replace('_', ' ')} ({unit})", xlim=left.get_xlim())
    right.set(title="Below zero, mixing pays" if series.is_exchange else "A peak is a magic size")
    right.margins(y=0.15)
    merits = np.pad(np.nan_to_num(-values if series.is_exchange else values), 1)
    peaks = np.flatnonzero((merits[1:-1] > np.maximum(merits[:-2], merits[2:])) & (merits[1:-1] > 0))
    for peak in peaks[np.argsort(-merits[peaks + 1])][:_MOST_LABELS]:
        label = f"{counts[peak]} {result.points[peak].point_group or ''}"
        offset = (0, -13 if series.is_exchange else 6)
        right.annotate(label, (counts[peak], values[peak]), offset, textcoords="offset points", ha="center", size=8)
    for axes in (left, right):
        axes.set_xlabel(f"number of {series.counted}", parse_math=False)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    return figure
