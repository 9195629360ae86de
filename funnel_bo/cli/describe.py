"""funnel-bo describe"""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from funnel_bo.cli.output import JsonFlag, print_json, print_table, working


def _morphology(atoms: Any, cutoff: float) -> dict[str, Any]:
    from funnel_bo.structure import cna, ptm
    from funnel_bo.structure.neighbours import nearest, shares

    shells = nearest(atoms, ptm.LARGEST_SHELL)  # the slowest step, so both methods share it
    methods = {
        "ptm": (ptm.PTM_NAMES, ptm.match_shells(*shells, cutoff)[0]),
        "cna": (cna.CNA_NAMES, cna.label_shells(*shells)),
    }
    return {
        "formula": atoms.get_chemical_formula(),
        "atoms": len(atoms),
        "periodic": bool(atoms.pbc.any()),
        **{
            method: dict(zip(names, shares(labels, len(names)).tolist(), strict=True))
            for method, (names, labels) in methods.items()
        },
    }


def describe(
    file: Annotated[Path, Argument(help="A structure file: XYZ, bare coordinates, or anything that ASE reads.")],
    cutoff: Annotated[float, Option(help="The largest RMSD that matches a template.")] = 0.1,
    format: Annotated[str | None, Option(help="xyz, or another of ASE's formats. [default: by the file]")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Give the morphology of each frame of a structure file."""
    from funnel_bo.structure.files import read_structures

    with working():
        frames = [_morphology(atoms, cutoff) for atoms in read_structures(file, format)]
    if as_json:
        print_json({"frames": frames})
        return
    shares = [f"{method}:{name}" for method in ("ptm", "cna") for name in frames[0][method]]
    rows = [
        [
            index,
            frame["formula"] + " (periodic)" * frame["periodic"],
            *(f"{share:.3f}" for method in ("ptm", "cna") for share in frame[method].values()),
        ]
        for index, frame in enumerate(frames, 1)
    ]
    print_table(["frame", "formula", *shares], rows)
