"""Reading a formula, in which a bracketed molecule stays whole and everything else is loose atoms."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from ase import Atoms
from ase.data import atomic_numbers, chemical_symbols
from ase.formula import Formula

from funnel_bo.system.elements import IS_NON_METAL
from funnel_bo.system.molecules import known_molecules, names_by_formula

_ELEMENT = re.compile(r"([A-Z][a-z]?)([0-9]*)")
_COUNT = re.compile(r"[0-9]*")


@dataclass
class Parts:
    """Counts, in the order of the formula."""

    loose: Counter[int] = field(default_factory=Counter)  # by atomic number
    molecules: Counter[str] = field(default_factory=Counter)  # by name


class _Unreadable(Exception):
    pass


def _closing_bracket(text: str, opening: int) -> int:
    depth = 0
    for index in range(opening, len(text)):
        depth += {"(": 1, ")": -1}.get(text[index], 0)
        if depth == 0:
            return index
    raise _Unreadable


def _terms(text: str) -> Iterator[tuple[int | str, int]]:
    """Each atomic number, or text within brackets, with its count."""
    place = 0
    while place < len(text):
        if text[place] == "(":
            closing = _closing_bracket(text, place)
            digits = _COUNT.findall(text, closing + 1)[0]
            yield text[place + 1 : closing], int(digits or 1)
            place = closing + 1 + len(digits)
        elif (element := _ELEMENT.match(text, place)) and element[1] in atomic_numbers:
            yield atomic_numbers[element[1]], int(element[2] or 1)
            place = element.end()
        else:
            raise _Unreadable


def _counts(text: str) -> Counter[int]:
    counts: Counter[int] = Counter()
    for term, count in _terms(text):
        counts.update(
            {number: count * n for number, n in ({term: 1} if isinstance(term, int) else _counts(term)).items()}
        )
    return counts


def _molecule_named(group: str, given: dict[str, Atoms]) -> str | None:
    """The name of the molecule that a bracketed group stands for, or ``None`` if it is not one."""
    if group in given:
        return group
    try:
        counts = _counts(group)
    except _Unreadable:
        if group in known_molecules():
            return group
        if "(" in group:
            return None
        raise ValueError(f"({group}) is neither a formula nor a known molecule; give it with --molecule FILE") from None
    formula = Formula.from_dict({chemical_symbols[number]: n for number, n in counts.items()}).format("hill")
    names = names_by_formula(given).get(formula)
    if names is None and group in known_molecules():
        return group
    names = names or names_by_formula(known_molecules()).get(formula, [])
    if len(names) > 1:
        raise ValueError(f"({group}) could be {' or '.join(f'({name})' for name in names)}; write one of those")
    if not names and "(" not in group and counts.total() > 1 and IS_NON_METAL[list(counts)].all():
        raise ValueError(
            f"({group}) is not a known molecule; give it with --molecule FILE, or drop the brackets for loose atoms"
        )
    return names[0] if names else None


def _add_terms(text: str, times: int, given: dict[str, Atoms], parts: Parts) -> None:
    for term, count in _terms(text):
        if isinstance(term, int):
            parts.loose[term] += times * count
        elif (name := _molecule_named(term, given)) is not None:
            parts.molecules[name] += times * count
        else:
            _add_terms(term, times * count, given, parts)


def read_formula(formula: str, given: dict[str, Atoms]) -> Parts:
    """``given`` molecules are matched by name or by formula, and come before the known ones."""
    parts = Parts()
    try:
        for addend in formula.strip().split("+"):  # ASE's formulas may be sums, such as 2Cu+Au
            times = _COUNT.findall(addend)[0]
            _add_terms(addend[len(times) :] or "?", int(times or 1), given, parts)
    except (_Unreadable, RecursionError):
        raise ValueError(
            f"composition must be a size or a formula such as 'Cu19Au19' (mind the capitals), got {formula!r}"
        ) from None
    return Parts(+parts.loose, +parts.molecules)
