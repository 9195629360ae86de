"""Writing structures as extended XYZ."""

import ase.io
from ase import Atoms

from funnel_bo._support import storage


def write_structures(path: storage.PathLike, frames: list[Atoms]) -> None:
    """Write extended XYZ, whole or not at all."""
    tidy = [frame.copy() for frame in frames]
    for copy, frame in zip(tidy, frames, strict=True):
        copy.calc = frame.calc
        # A line break in a user's text would end the header line.
        copy.info = {k: " ".join(v.splitlines()) if isinstance(v, str) else v for k, v in frame.info.items()}
    with storage.replacing(path) as scratch:
        ase.io.write(scratch, tidy, format="extxyz")
