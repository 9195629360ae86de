"""Search with your own calculator on two workers, then rank the isomers with a second potential.

From the command line, the first half is:

    funnel-bo search Cu7Au6 --potential own_calculator:build --param asap_cutoff=true --workers 2 --out run
"""

import tempfile

from ase.calculators.emt import EMT

from funnel_bo.search import find_minimum


def build(asap_cutoff=False):
    """Return any ASE calculator. Each worker gets its own."""
    return EMT(asap_cutoff=asap_cutoff)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as run:
        first = find_minimum(build(asap_cutoff=True), "Cu7Au6", budget=1000, workers=2, out=run)
        second = find_minimum(build(), "Cu7Au6", budget=500, learn=False, start=run)
    print(f"{first.energy:.4f} eV with the first potential. With the second:")
    for isomer in second.isomers[:5]:
        print(f"  {isomer.energy:.4f} eV, found {isomer.times_found} times")
