"""The ``--potential`` and ``--param`` options."""

import ast
import dataclasses
import os
import re
import sys
from typing import Annotated, Any

import typer

_BUILT_IN = {"lj": "LennardJones", "morse": "Morse", "sutton-chen": "SuttonChen", "gupta": "Gupta"}
_SPELLINGS = {"lennard-jones": "lj", "lennardjones": "lj", "suttonchen": "sutton-chen"}

PotentialOption = Annotated[
    str | None,
    typer.Option(help="lj (the default for a size), morse, sutton-chen, gupta, emt, or module:factory for your own."),
]
ParamOption = Annotated[
    list[str] | None,
    typer.Option(
        metavar="NAME=VALUE", help="An argument of the potential, or one pair's, as in r0.Cu-Au=2.6; repeatable."
    ),
]


def parse_parameters(bindings: list[str]) -> dict[str, Any]:
    """Values are Python literals where they parse as such, and text otherwise. ``r0.Cu-Au=2.6`` adds to a map."""
    parameters: dict[str, Any] = {}
    for number, binding in enumerate(bindings, 1):
        key, equals, text = (part.strip() for part in binding.partition("="))
        name, dot, pair = key.partition(".")
        if not (equals and name.isidentifier()):
            raise ValueError(f"--param must look like rho=14, but number {number} does not")
        try:
            value = ast.literal_eval({"true": "True", "false": "False"}.get(text, text))
        except (ValueError, SyntaxError):
            value = text
        if name in parameters and bool(dot) != isinstance(parameters[name], dict):
            raise ValueError(f"--param gives {name} both as a whole and for a pair of elements")
        parameters[name] = parameters.get(name, {}) | {pair: value} if dot else value
    return parameters


def build_potential(name: str | None, bindings: list[str] | None) -> Any:
    from funnel_bo import potentials

    name = name or "lj"
    parameters = parse_parameters(bindings or [])
    if ":" in name:
        sys.path.append(os.getcwd())  # a factory usually sits beside the run
        return potentials.Factory(name, parameters)
    key = name.lower().replace("_", "-")
    key = _SPELLINGS.get(key, key)
    if key == "emt":
        from ase.calculators.emt import EMT

        accepted = list(EMT.default_parameters)
        needed = []
    elif key in _BUILT_IN:
        fields = dataclasses.fields(getattr(potentials, _BUILT_IN[key]))
        accepted = [field.name for field in fields]
        needed = [field.name for field in fields if field.default is dataclasses.MISSING]
    else:
        raise ValueError(f"unknown potential {name!r}: choose from {', '.join(_BUILT_IN)}, emt, or give module:factory")
    if unknown := [parameter for parameter in parameters if parameter not in accepted]:
        raise ValueError(f"{key} has no parameter {unknown[0]!r}; it takes {', '.join(accepted)}")
    if missing := [parameter for parameter in needed if parameter not in parameters]:
        raise ValueError(f"{key} needs " + " ".join(f"--param {parameter}=..." for parameter in missing))
    if key == "emt":
        return potentials.Factory("ase.calculators.emt:EMT", parameters)
    try:
        return getattr(potentials, _BUILT_IN[key])(**parameters)
    except (ValueError, TypeError) as error:  # no value of --param is echoed, since one may be a secret
        raise ValueError(re.sub(r"^\w+\(.*\)", key, str(error).partition(", got ")[0])) from None


def potential_for(composition: Any, name: str | None, bindings: list[str] | None) -> Any:
    if name is None and isinstance(composition, str) and any(map(str.isupper, composition)):
        raise ValueError(
            f"{composition} needs a --potential, such as emt or module:factory; "
            "only a number of atoms has Lennard-Jones as its default"
        )
    return build_potential(name, bindings)
