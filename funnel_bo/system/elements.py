"""What is assumed of the elements: which are metals, and how far their bonds and contacts reach, in Angstrom."""

import numpy as np
from ase.data import chemical_symbols, covalent_radii
from ase.data.vdw_alvarez import vdw_radii


def _among(symbols: str) -> np.ndarray:
    """Booleans, indexed by atomic number."""
    return np.isin(chemical_symbols, symbols.split())


IS_NOBLE = _among("He Ne Ar Kr Xe Rn")
IS_VOLATILE = IS_NOBLE | _among("H N O F Cl Br I")  # these gather into molecules that only touch each other
IS_NON_METAL = IS_VOLATILE | _among("C P S Se")
IS_METALLOID = _among("B Si Ge As Sb Te")
IS_METAL = ~(IS_NON_METAL | IS_METALLOID)

# A bond between metals stretches far more than a covalent one. The 0.2 is for hydrogen: H2 is 1.2 of its two radii.
BOND_REACH = np.where(IS_METAL, 1.45 * covalent_radii, np.maximum(1.25 * covalent_radii, covalent_radii + 0.2))
_CONTACT_SLACK = 0.6  # the nearest atoms of two touching molecules can be 1 A beyond their van der Waals radii


def contact_reach(numbers: np.ndarray) -> np.ndarray:
    """Half the distance up to which two atoms of these non-metals touch without a bond."""
    return vdw_radii[numbers] + _CONTACT_SLACK
