"""Gin files and ``-hp`` statements, as the commands take them."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

BindingsOption = Annotated[
    list[str] | None,
    typer.Option("-hp", "--hyperparams", metavar="BINDING ...", help="Gin statements, which beat the files."),
]
_FLAGS = ("-hp", "--hyperparams")


def one_binding_per_flag(arguments: Sequence[str]) -> list[str]:
    """Typer takes one value for an option, so repeat ``-hp`` before each statement that follows it."""
    words = []
    following = False
    for previous, word in zip(["", *arguments], arguments, strict=False):
        following &= not word.startswith("-") and ("=" in word or word.startswith(("include ", "import ", "from ")))
        words += [_FLAGS[0], word] if following else [word]
        following |= previous in _FLAGS
    return words


def without_none(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def read_gin(files: Sequence[Path], bindings: Sequence[str] | None) -> None:
    from funnel_bo.tuning import read_config
    from funnel_bo.tuning.space import check_bindings

    for file in files:
        if not file.is_file():
            raise ValueError(f"there is no gin file {file}")
    # The modules that a gin file imports usually sit beside it, or beside the run.
    sys.path += [str(file.absolute().parent) for file in files] + [os.getcwd()]
    read_config(files, bindings or ())
    check_bindings()


def split_gin_files(words: Sequence[str] | None, name: str) -> tuple[str | None, list[Path]]:
    """A command's one argument, if it is given, and its gin files."""
    others = [word for word in words or () if not word.lower().endswith(".gin")]
    if unknown := [word for word in others if word.startswith("--")]:
        raise ValueError(f"no such option: {unknown[0]}")
    if len(others) > 1:
        raise ValueError(f"expected one {name}, got {' and '.join(others)}")
    return next(iter(others), None), [Path(word) for word in words or () if word not in others]


def configured(name: str, files: Sequence[Path], bindings: Sequence[str] | None) -> dict[str, Any]:
    """The arguments that gin binds for one of our configurables. Ranges get a checkpoint's best, or a seeded point."""
    if not (files or bindings):
        return {}
    import gin

    from funnel_bo.cli import configurables  # noqa: F401
    from funnel_bo.tuning import tune_hyperparameters

    read_gin(files, bindings)
    tune_hyperparameters(do_tune=False)
    return gin.get_bindings(f"funnel_bo.{name}")
