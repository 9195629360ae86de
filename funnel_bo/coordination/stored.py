"""The stored format of a coordinator; `Coordinator.state` writes the present version."""

import numpy as np

from funnel_bo._support.storage import Format, Tree


def _from_version_1(state: Tree) -> Tree:
    """Version 1 had given hyperparameters, tickets that never expired, and its counters in one list."""
    issued, version, dropped, width = state["counters"]
    settings = state["settings"]
    return {
        **{name: state[name] for name in ("descriptors", "energies", "visits", "estimates", "payloads", "modelled")},
        "format_version": 2,
        "settings": {**settings, "ticket_lifetime": None},
        "fit": None,
        "pending": [
            {"id": number, "source": source, "descriptor": descriptor, "issued_at": None}
            for number, source, descriptor in state["pending"]
        ],
        "receipts": np.zeros(0, np.int64),
        "issued": issued,
        "version": version,
        "dropped": dropped,
        "width": width,
    }


FORMAT = Format("Coordinator", (_from_version_1,))


def upgraded(state: Tree) -> Tree:
    """A state inside someone else's checkpoint has no header, so it carries its version. The first did not."""
    return FORMAT.upgraded(state, state.get("format_version", 1), "the coordinator's state")
