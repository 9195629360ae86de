"""Which of a data set's keys are its energies, and which forces belong to them."""

import re
from collections.abc import Sequence

# What a plain XYZ file's labels are read as.
COMMENT_ENERGY = "comment_energy"
EXTRA_COLUMNS = "extra_columns"
_ENERGY_WORDS = {"energy", "pe", "e"}
_FORCE_WORDS = {"forces", "force", "f", "gradients", "gradient", "grad"}
_QUALIFIERS = {"free", "total", "potential"}
_OTHER_ENERGIES = {"kinetic", "fermi", "zero", "std", "var", "variance", "error", "weight"}


def _words(key: str) -> list[str]:
    return re.findall(r"[a-z0-9]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", key).lower())


def _family(key: str) -> tuple[str, ...]:
    """What the keys of one calculation share: ``("ref",)`` for REF_energy and REF_forces."""
    if key in (COMMENT_ENERGY, EXTRA_COLUMNS):
        return ()
    return tuple(word for word in _words(key) if word not in _ENERGY_WORDS | _FORCE_WORDS | _QUALIFIERS)


def _named(keys: Sequence[str], words: set[str]) -> list[str]:
    return [key for key in keys if words & set(_words(key)) and not _OTHER_ENERGIES & set(_words(key))]


def _energy_keys(scalars: Sequence[str]) -> list[str]:
    """With smeared electrons the forces are the derivative of the free energy, so it displaces its family."""
    keys = _named(scalars, _ENERGY_WORDS)
    smeared = {_family(key) for key in keys if "free" in _words(key)}
    return [key for key in keys if "free" in _words(key) or _family(key) not in smeared]


def holds_gradients(key: str) -> bool:
    return any(word.startswith("grad") for word in _words(key))


def choose_keys(
    scalars: Sequence[str], vectors: Sequence[str], energy_key: str | None, forces_key: str | None
) -> tuple[str, str]:
    """The keys of the energy and of the forces, from those of all numbers and of all ``(n, 3)`` arrays."""
    all_energies = _energy_keys(scalars)
    all_forces = _named(vectors, _FORCE_WORDS)
    # Unnamed columns might be velocities; only an unnamed energy beside them says that they are forces.
    if not all_forces and EXTRA_COLUMNS in vectors and all_energies == [COMMENT_ENERGY]:
        all_forces = [EXTRA_COLUMNS]
    energies = _candidates("energy", energy_key, all_energies, scalars)
    forces = _candidates("forces", forces_key, all_forces, vectors)

    pairs = [(energy, force) for energy in energies for force in forces]
    related = [(energy, force) for energy, force in pairs if _family(energy) == _family(force)]
    if len(related) == 1 or (energy_key and forces_key):
        return (related or pairs)[0]
    if related:
        choices = "; ".join(f"{energy} with {force}" for energy, force in related)
        same_energy = len({energy for energy, _ in related}) == 1
        cure = f'forces_key="{related[0][1]}"' if same_energy else f'energy_key="{related[0][0]}"'
        raise ValueError(f"the frames hold more than one set of labels ({choices}). Choose one, as with {cure}")
    energy, force = pairs[0]
    has_own_partner = _family(force) in map(_family, all_energies) or _family(energy) in map(_family, all_forces)
    if len(pairs) > 1 or has_own_partner:
        raise ValueError(
            f"cannot tell which forces ({', '.join(forces)}) belong to which energy ({', '.join(energies)}). "
            f'Name both, as with energy_key="{energy}" forces_key="{force}"'
        )
    return energy, force


def _candidates(kind: str, key: str | None, usual: list[str], seen: Sequence[str]) -> list[str]:
    candidates = usual if key is None else [name for name in seen if name == key]
    if not candidates:
        names = ", ".join(seen) or "none"
        raise ValueError(f"frame 0 has no {key or kind}; its keys are: {names}. Name one with {kind}_key")
    return candidates
