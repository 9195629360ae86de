"""The options that say how a training file holds its labels."""

import re

LABEL_OPTIONS = ("energy_key", "forces_key", "energy_unit", "forces_unit", "length_unit", "gradients", "check_forces")


def as_flags(message: str) -> str:
    """The reader names Python's arguments, such as energy_key="E"; here they are --energy-key E."""

    def flag(match: re.Match[str]) -> str:
        name = match[1].replace("_", "-")
        value = match[2]
        if value in (None, "True", "False"):
            return f"--no-{name}" if value == "False" else f"--{name}"
        return f"--{name} {value[1:-1]}"

    names = "|".join(f"{name}(?==)" if name == "gradients" else name for name in LABEL_OPTIONS)
    return re.sub(rf'\b({names})\b(?:=(True|False|"[^"]*"))?', flag, message)
