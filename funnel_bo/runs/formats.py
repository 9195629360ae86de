"""The stored formats of a run folder, each with its own version and schema."""

import logging
from typing import Any

import numpy as np
from ase import Atoms
from ase.constraints import FixAtoms

from funnel_bo._support import storage
from funnel_bo._support.storage import Tree
from funnel_bo.search import stored
from funnel_bo.system.system import Molecule, System

logger = logging.getLogger(__name__)


def _checkpoint_2(old: Tree) -> Tree:
    """Version 1 kept no ledger, and left its last calls out of the checkpoint, so their number is not known here."""
    return {"method": "direct", "unrecorded": None, "search": stored.from_version_1(old)}


def _settings_2(old: Tree) -> Tree:
    return old | {"method": "direct", "call_timeout": None, "potential_settings": {}, "potential_digest": None}


# method: which search; search: its own tree; unrecorded: how many of that tree's "calls" are not in the ledger
CHECKPOINT = storage.Format("search checkpoint", (_checkpoint_2,))
SETTINGS = storage.Format("search settings", (_settings_2,))
SYSTEM = storage.Format("search system")


def _storable(values: dict[str, Any]) -> dict[str, Any]:
    kept = {}
    for name, value in values.items():
        try:
            kept[name] = storage.plain_copy(name, value)
        except TypeError:
            logger.warning("the atoms' %r cannot be stored, so a resumed run will lack it", name)
    return kept


def system_tree(system: System, starts: list[Atoms]) -> Tree:
    template = system.template
    return {
        "arrays": _storable(template.arrays),
        "info": _storable(template.info),
        "cell": template.cell.array,
        "pbc": template.pbc,
        "fixed": system.fixed,
        "n_support": system.n_support,
        "molecules": [
            {"name": each.name, "atoms": each.atoms, "shape": each.shape, "bonds": each.bonds}
            for each in system.molecules
        ],
        "starts": [
            {"numbers": each.numbers, "positions": each.positions, "cell": each.cell.array, "pbc": each.pbc}
            for each in starts
        ],
    }


def system_in(tree: Tree) -> tuple[System, list[Atoms]]:
    template = Atoms(tree["arrays"]["numbers"], cell=tree["cell"], pbc=tree["pbc"], info=tree["info"])
    template.arrays.update(tree["arrays"])
    if tree["fixed"].any():
        template.set_constraint(FixAtoms(np.flatnonzero(tree["fixed"])))
    molecules = tuple(Molecule(row["atoms"], row["shape"], row["bonds"], row["name"]) for row in tree["molecules"])
    starts = [Atoms(row["numbers"], row["positions"], cell=row["cell"], pbc=row["pbc"]) for row in tree["starts"]]
    return System(template, tree["n_support"], molecules), starts
