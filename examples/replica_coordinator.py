"""48 replicas of your own search, steered by a Coordinator.

The search here is a toy: a random walk on compositions, with a wide shallow funnel and a narrow deep one.
Replace `describe`, `moved` and `descend` with your own.
"""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

from funnel_bo import Coordinator

REPLICAS = 48
ROUNDS = 20
WIDE = np.sqrt([0.05, 0.15, 0.05, 0.25, 0.5])
NARROW = np.sqrt([0.6, 0.2, 0.0, 0.0, 0.2])


def describe(structure):
    """Shares of five kinds of environment, to the nearest 2%."""
    return np.round(50 * structure**2) / 50


def energy(structure):
    wide, narrow = (np.sum((structure - centre) ** 2) for centre in (WIDE, NARROW))
    return -390 - max(6 * np.exp(-wide / 0.4), 8 * np.exp(-narrow / 0.06))


def moved(structure, size, rng):
    trial = np.abs(structure + rng.normal(0, size, 5))
    return trial / np.linalg.norm(trial)


def descend(structure, seed):
    """One replica's turn, which is the expensive part."""
    rng = np.random.default_rng(seed)
    for _ in range(20):
        structure = min(structure, moved(structure, 0.03, rng), key=energy)
    return structure


rng = np.random.default_rng(0)
coordinator = Coordinator()
coordinator.tell(describe(WIDE), energy(WIDE), payload=WIDE)  # the search starts in the wrong funnel

with ThreadPoolExecutor(8) as pool:
    for _ in range(ROUNDS):
        # Offer cheap new proposals, not only structures already held: there must be somewhere to be sent.
        lowest = sorted(coordinator.landings, key=lambda landing: landing.energy)[:10]
        proposals = [moved(lowest[i].payload, rng.uniform(0.05, 0.5), rng) for i in rng.integers(len(lowest), size=400)]
        tickets = coordinator.ask(list(enumerate(map(describe, proposals))), q=REPLICAS, max_family_size=1)
        turns = [pool.submit(descend, proposals[ticket.source], ticket.id) for ticket in tickets]
        for ticket, turn in zip(tickets, turns, strict=True):
            landed = turn.result()
            coordinator.tell(describe(landed), energy(landed), payload=landed, ticket=ticket)

print(f"{len(coordinator)} morphologies; lowest {coordinator.best.energy:.2f} at {coordinator.best.descriptor}")
assert coordinator.best.energy < -397, "the wide funnel bottoms out at -396"
