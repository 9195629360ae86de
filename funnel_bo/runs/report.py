"""Between what a search has found and what its user reads."""

import csv
from pathlib import Path
from typing import Any

import numpy as np
from ase import Atoms
from ase.calculators.singlepoint import SinglePointCalculator

from funnel_bo._support import storage
from funnel_bo.runs.result import Isomer
from funnel_bo.search.protocol import Found
from funnel_bo.structure.cna import CNA_NAMES, cna_fractions
from funnel_bo.structure.neighbours import neighbour_distance
from funnel_bo.structure.writing import write_structures
from funnel_bo.system.sameness import Sameness
from funnel_bo.system.system import System

_CONVERGED_FORCE = 0.005  # in bond energies for each neighbour distance
_SAME_WITHIN = 0.05  # neighbour distances


def as_isomer(found: Found, system: System) -> Isomer:
    atoms = system.template.copy()
    atoms.positions = found.positions
    atoms.info.update(converged=found.converged, times_found=found.times_found, first_call=found.first_call)
    if found.origins:
        atoms.info["origins"] = np.array(found.origins)
    atoms.calc = SinglePointCalculator(atoms, energy=found.energy, forces=-found.gradient)
    return Isomer(
        atoms=atoms,
        energy=found.energy,
        largest_force=float(np.linalg.norm(found.gradient[~system.fixed], axis=1).max()),
        morphology=dict(zip(CNA_NAMES, cna_fractions(found.positions[system.n_support :]).tolist(), strict=True)),
        times_found=found.times_found,
        first_call=found.first_call,
        converged=found.converged,
        origins=found.origins,
        system=system,
    )


def as_found(atoms: Atoms, summary: dict[str, Any]) -> Found:
    """From a result's file. Version 1 did not say which structures had converged, but their forces do."""
    gradient = -atoms.get_forces(apply_constraint=False)
    force_scale = (summary.get("energy_scale") or 0) / (summary.get("length_scale") or 1)
    converged = atoms.info.get("converged", np.abs(gradient).max() < _CONVERGED_FORCE * force_scale)
    origins = tuple(np.ravel(atoms.info.get("origins", ())).tolist())
    return Found(
        atoms.positions,
        float(atoms.get_potential_energy()),
        gradient,
        bool(converged),
        int(atoms.info.get("first_call", 1)),
        int(atoms.info.get("times_found", 1)),
        origins,
    )


def merged(new: list[Found], saved: list[Found], system: System) -> list[Found]:
    """Both lists as one, lowest first. Of two copies of a structure, a converged one is kept, or else the lower."""
    same = Sameness(system)
    tolerance = _SAME_WITHIN * neighbour_distance(saved[0].positions)
    kept: list[Found] = []
    for found in sorted(new + saved, key=lambda found: (not found.converged, found.energy)):
        if not any(same(found.positions, other.positions, tolerance) for other in kept):
            kept.append(found)
    kept.sort(key=lambda found: found.energy)
    return kept[:1] + [found for found in kept[1:] if found.converged]


def write_isomers(folder: Path, isomers: list[Isomer]) -> None:
    for isomer in isomers:
        isomer.atoms.info["point_group"] = isomer.point_group or ""
    write_structures(folder / "isomers.extxyz", [isomer.atoms for isomer in isomers])
    with storage.replacing(folder / "isomers.csv") as scratch, scratch.open("w", newline="") as file:
        table = csv.writer(file)
        facts = ("times_found", "first_call", "converged", "point_group")
        table.writerow(["rank", "energy", "gap", "largest_force", *CNA_NAMES, *facts, "origins"])
        for rank, isomer in enumerate(isomers, 1):
            gap = isomer.energy - isomers[0].energy
            numbers = [f"{isomer.energy:.12g}", f"{gap:.6g}", f"{isomer.largest_force:.2g}"]
            shares = [round(share, 4) for share in isomer.morphology.values()]
            origins = " ".join(map(str, isomer.origins))
            table.writerow([rank, *numbers, *shares, *(getattr(isomer, name) for name in facts), origins])
