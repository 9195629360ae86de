"""Where frames are kept: a structure file, sGDML's arrays, or a search's run folder."""

import zipfile
from pathlib import Path

import numpy as np
from ase import Atoms
from ase.data import chemical_symbols

from funnel_bo._support.storage import PathLike
from funnel_bo.structure.files import MAX_BYTES, read_structures

LEDGER = "calls.extxyz"
# sGDML's names, then those of the revised MD17 data set.
_ARRAYS = {
    "numbers": ("z", "nuclear_charges"),
    "positions": ("R", "coords"),
    "energies": ("E", "energies"),
    "forces": ("F", "forces"),
}


def _read_arrays(path: Path) -> list[Atoms]:
    with zipfile.ZipFile(path) as archive:
        if sum(member.file_size for member in archive.infolist()) > MAX_BYTES:
            raise ValueError(f"it unpacks to more than {MAX_BYTES:,} bytes")
    with np.load(path, allow_pickle=False) as file:
        arrays = []
        for kind, names in _ARRAYS.items():
            if not (present := [name for name in names if name in file]):
                raise ValueError(f"it has no {kind} ({' or '.join(names)}); its arrays are: {', '.join(file)}")
            arrays.append(file[present[0]])
        declared = {name: str(file[name].astype(str).item()) for name in file if name.lower().endswith("_unit")}
    numbers, positions, energies, forces = arrays
    shape = (energies.size, len(numbers), 3)
    if numbers.ndim != 1 or positions.shape != shape or forces.shape != shape:
        shapes = ", ".join(f"{kind} {list(array.shape)}" for kind, array in zip(_ARRAYS, arrays, strict=True))
        raise ValueError(f"its shapes must be (n), (frames, n, 3), (frames) and (frames, n, 3), but are {shapes}")
    if not np.isin(numbers, np.arange(len(chemical_symbols))).all():
        raise ValueError(f"its numbers must be atomic numbers, but are {numbers.tolist()}")
    frames = []
    for x, energy, force in zip(positions, energies.astype(float).ravel().tolist(), forces, strict=True):
        atoms = Atoms(numbers.astype(int), x, info={"energy": energy, **declared})
        atoms.arrays["forces"] = force
        frames.append(atoms)
    return frames


def read_frames(path: PathLike) -> list[Atoms]:
    """The frames of a structure file, of an ``.npz`` data set, or of a run folder's ledger, labels and all."""
    source = Path(path)
    if source.is_dir():
        if not (source / LEDGER).is_file():
            raise ValueError(f"the folder {source} has no {LEDGER}: it is not a search that kept its calls")
        return read_structures(source / LEDGER)
    if source.suffix.lower() != ".npz" or not source.is_file():
        return read_structures(source)
    try:
        return _read_arrays(source)
    except (ValueError, TypeError, zipfile.BadZipFile, EOFError) as error:
        raise ValueError(f"cannot read {source}: {error}") from error
