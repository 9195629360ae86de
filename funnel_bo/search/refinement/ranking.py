"""From where each start ended to the distinct isomers, in their new order."""

from dataclasses import replace

import numpy as np

from funnel_bo.search.protocol import Findings, Found
from funnel_bo.system.sameness import Sameness


def ranked(
    ends: list[Found | None], same: Sameness, same_energy: float, failures: int, length_scale: float | None = None
) -> Findings:
    """``ends[k]`` is where the isomer of rank k + 1 got to, if anywhere. Those that met are listed once."""
    reached = [replace(end, origins=(rank,)) for rank, end in enumerate(ends, 1) if end is not None]
    isomers: list[Found] = []
    for end in sorted(reached, key=lambda end: (not end.converged, end.energy)):
        near = (k for k, other in enumerate(isomers) if abs(other.energy - end.energy) < same_energy)
        twin = next((k for k in near if same(end.positions, isomers[k].positions)), None)
        if twin is None:
            isomers.append(end)
        else:
            origins = tuple(sorted(isomers[twin].origins + end.origins))
            isomers[twin] = replace(isomers[twin], origins=origins, times_found=len(origins))
    isomers.sort(key=lambda isomer: isomer.energy)
    listed = isomers[:1] + [isomer for isomer in isomers[1:] if isomer.converged]
    missing = np.setdiff1d(np.arange(len(ends)) + 1, [rank for isomer in listed for rank in isomer.origins])
    return Findings(
        listed,
        history=[(end.first_call, end.energy) for end in reached],
        relaxations=len(reached),
        notes={"left_out": "the earlier ranks " + ", ".join(map(str, missing))} if len(missing) else {},
        failures=failures,
        length_scale=length_scale,
    )
