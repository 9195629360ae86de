"""The stored format of a coordinator, and its migrations."""

from dataclasses import replace

import numpy as np
import torch

from funnel_bo._support.storage import Format, Tree
from funnel_bo.coordination.archive import Archive
from funnel_bo.coordination.landscape import Landscape
from funnel_bo.coordination.records import Landing, Ticket
from funnel_bo.coordination.tickets import Receipts, TicketBook
from funnel_bo.gp.hyperparameters import Hyperparameters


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


def as_tree(
    landscape: Landscape, archive: Archive, book: TicketBook, receipts: Receipts, seed: int, width: int | None
) -> Tree:
    settings = landscape.settings
    schedule = landscape.schedule
    is_length_fitted, _, is_noise_fitted = schedule.free[0]
    fit = {
        "length_scale": settings.length_scale,
        "amplitude": settings.amplitude,
        "noise": settings.noise,
        "power": settings.power,
        "next_at_sites": float(schedule.next_sites[0]),
        "next_at_changes": float(schedule.next_changes[0]),
    }
    return {
        "format_version": FORMAT.version,
        "settings": {
            "length_scale": None if is_length_fitted else settings.length_scale,
            "noise": None if is_noise_fitted else settings.noise,
            "metric": landscape.posterior.kernel.metric,
            "energy_cap": landscape.energy_cap,
            "max_model_size": landscape.max_size,
            "ticket_lifetime": book.lifetime,
            "seed": seed,
        },
        "fit": fit if landscape.is_fitted else None,
        "descriptors": np.array([landing.descriptor for landing in archive.landings]),
        "energies": np.array(archive.energies),
        "visits": np.array([landing.visits for landing in archive.landings]),
        "estimates": np.array(archive.estimates),
        "payloads": [landing.payload for landing in archive.landings],
        "modelled": np.array(list(landscape.modelled), dtype=np.int64),
        "pending": [
            {"id": number, "source": each.source, "descriptor": each.descriptor, "issued_at": book.issued_at[number]}
            for number, each in book.pending.items()
        ],
        "receipts": np.array(list(receipts.digests), dtype=np.int64),
        "issued": book.issued,
        "version": archive.version,
        "dropped": archive.dropped,
        "width": width,
    }


def fill(landscape: Landscape, archive: Archive, book: TicketBook, state: Tree) -> None:
    """Make the parts of a new coordinator the stored ones."""
    descriptors = np.array(state["descriptors"], np.float64)
    energies, visits, estimates = (state[name].tolist() for name in ("energies", "visits", "estimates"))
    normalise = landscape.posterior.kernel.normalise
    keys = normalise(torch.from_numpy(descriptors)).numpy() if len(descriptors) else descriptors
    for key, *fields in zip(keys, descriptors, energies, state["payloads"], visits, estimates, strict=True):
        archive.append(key, Landing(*fields))
    archive.version = archive.urgent_version = state["version"]
    archive.dropped = state["dropped"]
    landscape.modelled = dict.fromkeys(state["modelled"].tolist())
    if fit := state["fit"]:
        power = fit.get("power", Hyperparameters.power)
        landscape.settings = Hyperparameters(fit["length_scale"], fit["amplitude"], fit["noise"], 0.0, power)
        next_sites, next_changes = np.array([[fit["next_at_sites"]], [fit["next_at_changes"]]])
        landscape.schedule = replace(landscape.schedule, next_sites=next_sites, next_changes=next_changes)
    for entry in state["pending"]:
        book.open([Ticket(entry["id"], entry["source"], tuple(entry["descriptor"]))], entry["issued_at"])
    book.issued = state["issued"]
