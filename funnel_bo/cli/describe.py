"""funnel-bo describe"""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from funnel_bo.cli.output import JsonFlag, print_json, print_table, working


def describe(
    file: Annotated[Path, Argument(help="A structure file: XYZ, bare coordinates, or anything that ASE reads.")],
    cutoff: Annotated[float, Option(help="The largest RMSD that matches a template.")] = 0.1,
    as_json: JsonFlag = False,
) -> None:
    """Give the morphology of each frame of a structure file."""
    from funnel_bo.structure.cna import CNA_NAMES, cna_fractions
    from funnel_bo.structure.files import read_structures
    from funnel_bo.structure.ptm import PTM_NAMES, ptm_fractions

    with working():
        frames: list[dict[str, Any]] = [
            {
                "formula": atoms.get_chemical_formula(),
                "atoms": len(atoms),
                "periodic": bool(atoms.pbc.any()),
                "ptm": dict(zip(PTM_NAMES, ptm_fractions(atoms, cutoff).tolist(), strict=True)),
                "cna": dict(zip(CNA_NAMES, cna_fractions(atoms).tolist(), strict=True)),
            }
            for atoms in read_structures(file)
        ]
    if as_json:
        print_json({"frames": frames})
        return
    shares = [f"ptm:{name}" for name in PTM_NAMES] + [f"cna:{name}" for name in CNA_NAMES]
    rows = [
        [
            index,
            frame["formula"] + " (periodic)" * frame["periodic"],
            *(f"{share:.3f}" for method in ("ptm", "cna") for share in frame[method].values()),
        ]
        for index, frame in enumerate(frames, 1)
    ]
    print_table(["frame", "formula", *shares], rows)
