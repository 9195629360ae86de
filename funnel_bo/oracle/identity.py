"""Telling one potential from another: by its settings, by a digest of it, and by its energies."""

import hashlib
import inspect
import io
import pickle
import re
import sys
from collections.abc import Sequence
from contextlib import suppress
from itertools import cycle, islice
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from funnel_bo.oracle.opening import uses_programs
from funnel_bo.oracle.oracle import Oracle
from funnel_bo.oracle.pools import PoolBroken
from funnel_bo.potentials.base import Potential
from funnel_bo.potentials.calculator import CalculatorPotential, Factory
from funnel_bo.potentials.calls import Ask, Call
from funnel_bo.structure.neighbours import neighbour_distance

# Text is kept only under a name that is known to describe a method, since any other could be a password.
_DESCRIPTIVE = re.compile(r"(method|xc|func|functional|basis|mode|model|modal|task|damping|setups|orcasimpleinput)")
_PLAIN_TEXT = re.compile(r"[\w .,+*()!/-]{1,80}")
_SECRET = re.compile(r"key|token|secret|pass|pwd|auth|cred|licen[cs]e|account|(^|_)(pin|id)($|_)")
_HIDDEN = "(hidden)"
_ATTEMPTS = 4  # the potential may be noisy, or fail now and then
_SAME_WITHIN = 0.01  # bond energies
_NOISY_WITHIN = 0.1
_LEAST_BOND = 1e-4  # of the whole energy, where only structures at rest are known
_NUDGE = 1e-4  # neighbour distances; enough that no calculator answers from its cache
_before_use: dict[str, str] = {}  # digests


def _public(name: str, value: Any) -> Any:
    value = value.tolist() if isinstance(value, (np.ndarray, np.generic)) and value.size < 20 else value
    if _SECRET.search(name.lower()):
        return _HIDDEN
    if value is None or isinstance(value, (bool, int)) or (isinstance(value, float) and np.isfinite(value)):
        return value
    if isinstance(value, dict):
        return {str(key): _public(str(key), item) for key, item in value.items()}
    if isinstance(value, (list, tuple)) and len(value) < 20:
        return [_public(name, item) for item in value]
    is_description = isinstance(value, str) and _DESCRIPTIVE.fullmatch(name.lower()) and _PLAIN_TEXT.fullmatch(value)
    return value if is_description else _HIDDEN


def public_settings(source: Any, potential: Potential) -> dict[str, Any]:
    """What may be written down about a potential beside its name."""
    settings: dict[str, Any] = {}
    if isinstance(source, Factory):
        settings["factory"] = source.target
        settings["arguments"] = _public("", source.arguments)
    if isinstance(potential, CalculatorPotential):
        settings["calculators"] = [
            {"name": type(calculator).__name__, "parameters": _public("", _parameters(calculator))}
            for calculator in potential.calculators
        ]
    return settings


def _parameters(calculator: Any) -> dict[str, Any]:
    parameters: Any = getattr(calculator, "parameters", None) or getattr(calculator, "params", {})
    parameters = parameters.todict() if hasattr(parameters, "todict") else parameters
    return dict(parameters) if isinstance(parameters, dict) else {}


def title(potential: Potential) -> str:
    """The name with the method, such as ``TBLite (GFN1-xTB)``."""
    calculators = potential.calculators if isinstance(potential, CalculatorPotential) else []
    words = [
        value
        for calculator in calculators
        for value in _public("", _parameters(calculator)).values()
        if isinstance(value, str) and value != _HIDDEN
    ]
    words = [type(calculator).__name__ for calculator in calculators[1:]] + words
    return f"{potential.name} ({', '.join(words)})" if words else potential.name


class _Digester(pickle.Pickler):
    """Pickles by content what a plain pickle would give by name or by address."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self._modules: set[str] = set()

    def persistent_id(self, thing: Any) -> Any:
        if isinstance(thing, ModuleType):
            return thing.__name__
        if isinstance(thing, CodeType):
            return thing.co_code, thing.co_consts, thing.co_names
        if isinstance(thing, type):
            return thing.__qualname__, [self._source(base.__module__) for base in inspect.getmro(thing)]
        if isinstance(thing, FunctionType):
            enclosed = [cell.cell_contents for cell in thing.__closure__ or ()]
            return thing.__code__, thing.__defaults__, enclosed, self._source(thing.__module__)
        if isinstance(thing, (set, frozenset)):
            return sorted(map(repr, thing))
        if hasattr(type(thing), "detach") and hasattr(thing, "numpy"):
            return [thing.detach().cpu().numpy()]
        return None

    def _source(self, module: str) -> bytes:
        file = getattr(sys.modules.get(module), "__file__", None) or ""
        if module in self._modules or not file.endswith(".py"):
            return b""
        self._modules.add(module)
        return Path(file).read_bytes()


def digest(potential: Potential) -> str | None:
    """Of a potential's contents and code. ``None`` if it cannot be taken, or would miss an outside program."""
    if uses_programs(potential):
        return None
    file = io.BytesIO()
    with suppress(Exception):  # a user's object can refuse pickling in any way
        _Digester(file).dump(potential.calculator if isinstance(potential, CalculatorPotential) else potential)
        present = hashlib.sha256(file.getbuffer()).hexdigest()
        return _before_use.get(present, present)
    return None


def note_use(potential: Potential, unused_digest: str | None) -> None:
    """Calls leave their traces in a potential, which is no other for that if it is passed again."""
    if unused_digest is not None and (used := digest(potential)) is not None:
        _before_use[used] = unused_digest


def _agree(misses: np.ndarray) -> bool:
    """Whether the last miss is slight, or all are small and scatter as noise would."""
    if abs(misses[-1]) < _SAME_WITHIN:
        return True
    return len(misses) == _ATTEMPTS and abs(misses.mean()) < min(4 * misses.std(), _NOISY_WITHIN)


def check_same_energies(oracle: Oracle, references: Sequence[Call], bond_energy: float | None) -> None:
    """Pay for a call beside a known one. If another potential answers, raise, and leave the ledger as it was."""
    length = neighbour_distance(references[0].positions)
    if bond_energy is None:  # forces far from a minimum are about five bond energies over a bond length
        forces = [call.gradient.std() for call in (*oracle.calls, *references) if not call.failed]
        bond_energy = max(0.2 * length * float(np.median(forces)), _LEAST_BOND * abs(references[0].energy))
    rng = np.random.default_rng(oracle.total)
    made = []
    misses = []
    affordable = _ATTEMPTS if oracle.budget is None else min(_ATTEMPTS, oracle.budget - oracle.total)
    for known in islice(cycle(references), affordable):
        nudge = rng.normal(0, _NUDGE * length, known.positions.shape)
        try:
            oracle.pool.submit(0, Ask(known.positions + nudge, afresh=True))
            ((_, call),) = oracle.pool.collect()
        except PoolBroken as error:
            raise ValueError(oracle.redact(str(error))) from error
        made.append(call)
        misses.append(call.energy - known.energy - 0.5 * ((known.gradient + call.gradient) * nudge).sum())
        if _agree(np.array(misses) / bond_energy):
            for call in made:
                oracle.record_aside(call)
            return
    now = oracle.redact(made[0].error) or format(made[0].energy, ".8g")
    raise ValueError(
        f"cannot resume with another potential: a structure had the energy {references[0].energy:.8g}, "
        f"and now gives {now}"
    )
