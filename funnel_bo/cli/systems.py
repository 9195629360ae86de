"""The options that say what is searched, besides the formula."""

from pathlib import Path
from typing import Annotated

from typer import Option

SupportOption = Annotated[
    Path | None, Option(metavar="FILE", help="A periodic slab or a core to put the atoms on. Fixed atoms stay fixed.")
]
MoleculeOption = Annotated[
    list[str] | None,
    Option(
        metavar="[NAME=]FILE", help="A molecule for the formula's brackets, by default named as its file; repeatable."
    ),
]
ChargeOption = Annotated[int | None, Option(help="The total charge.")]
SpinOption = Annotated[int | None, Option(help="The multiplicity 2S + 1: 1 is a singlet.")]


def named_molecules(options: list[str] | None) -> dict[str, Path] | None:
    files: dict[str, Path] = {}
    for option in options or []:
        name, _, file = option.partition("=")
        if not file or Path(option).exists():
            name = Path(option).stem
            file = option
        if files.setdefault(name, Path(file)) != Path(file):
            raise ValueError(f"two molecules are called {name}; give each a name, as in --molecule NAME=FILE")
    return files or None
