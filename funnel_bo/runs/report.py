"""From the search's reduced units to a result, and from a result to files."""

import csv
from pathlib import Path

import numpy as np
from ase import Atoms
from ase.calculators.singlepoint import SinglePointCalculator

from funnel_bo._support import storage
from funnel_bo.moves.survey import SIGNATURES
from funnel_bo.relax.requests import Units
from funnel_bo.runs.result import Isomer, SearchResult
from funnel_bo.search.isomers import Entry
from funnel_bo.search.state import State
from funnel_bo.structure.cna import CNA_NAMES, cna_fractions
from funnel_bo.structure.writing import write_structures


def as_isomer(entry: Entry, template: Atoms, units: Units) -> Isomer:
    minimum, atoms = entry.minimum, template.copy()
    energy, forces = (
        units.zero + units.energy * minimum.energy,
        -minimum.gradient * (units.energy / units.length),
    )
    atoms.positions = units.centre + units.length * minimum.positions
    atoms.info.update(times_found=entry.times_found, first_call=entry.first_call)
    atoms.calc = SinglePointCalculator(atoms, energy=energy, forces=forces)
    morphology = dict(zip(CNA_NAMES, cna_fractions(minimum.positions).tolist(), strict=True))
    largest_force = float(np.linalg.norm(forces, axis=1).max())
    return Isomer(atoms, energy, largest_force, morphology, entry.times_found, entry.first_call)


def as_result(search: State, isomers: list[Isomer], units: Units, seconds: float, stopped_by: str) -> SearchResult:
    cost, parents = search.cost, search.parents.values()
    bonds = np.array([parent.survey.counts[SIGNATURES] for parent in parents])
    shares = bonds[:, [0, 2]] / bonds.sum(1, keepdims=True).clip(1)
    energies = units.zero + units.energy * np.array([parent.energy for parent in parents])
    return SearchResult(
        isomers=isomers,
        energy=isomers[0].energy,
        evaluations=cost.evaluations,
        charged=cost.charged(len(search.species)),
        relaxations=cost.relaxations,
        failures=cost.failures,
        seconds=seconds,
        stopped_by=stopped_by,
        length_scale=units.length,
        energy_scale=units.energy,
        history=np.array(search.history) * [1, units.energy] + [0, units.zero],
        morphologies=np.column_stack([shares, energies]),
    )


def write_isomers(folder: Path, isomers: list[Isomer]) -> None:
    write_structures(folder / "isomers.extxyz", [isomer.atoms for isomer in isomers])
    with storage.replacing(folder / "isomers.csv") as scratch, scratch.open("w", newline="") as file:
        table = csv.writer(file)
        table.writerow(["rank", "energy", "gap", "largest_force", *CNA_NAMES, "times_found", "first_call"])
        for rank, isomer in enumerate(isomers, 1):
            gap, shares = isomer.energy - isomers[0].energy, [round(s, 4) for s in isomer.morphology.values()]
            numbers = [f"{isomer.energy:.12g}", f"{gap:.6g}", f"{isomer.largest_force:.2g}"]
            table.writerow([rank, *numbers, *shares, isomer.times_found, isomer.first_call])
