"""48 replicas of your own search, steered by a Coordinator.

The search here is a toy: a random walk on compositions, with a wide shallow funnel and a narrow deep one.
Replace `describe` and `explore` with your own.
"""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

from funnel_bo import Coordinator

REPLICAS, ROUNDS = 48, 12
WIDE, NARROW = np.sqrt([0.05, 0.15, 0.05, 0.25, 0.5]), np.sqrt([0.6, 0.2, 0.0, 0.0, 0.2])


def describe(structure):
    """Shares of five kinds of environment, to the nearest 2%."""
    return np.round(50 * structure**2) / 50


def energy(structure):
    wide, narrow = (np.sum((structure - centre) ** 2) for centre in (WIDE, NARROW))
    return -390 - max(6 * np.exp(-wide / 0.4), 8 * np.exp(-narrow / 0.06))


def explore(structure, seed):
    """One replica's turn: a jump, then a short greedy descent."""
    rng = np.random.default_rng(seed)
    for step, size in enumerate([0.2] + [0.03] * 6):
        trial = np.abs(structure + rng.normal(0, size, 5))
        trial /= np.linalg.norm(trial)
        if step == 0 or energy(trial) < energy(structure):
            structure = trial
    return structure


coordinator = Coordinator()
coordinator.tell(describe(WIDE), energy(WIDE), payload=WIDE)  # every replica starts in the wrong funnel


def replica(ticket):
    landed = explore(landings[ticket.source].payload, seed=ticket.id)
    return describe(landed), energy(landed), landed, ticket


with ThreadPoolExecutor(8) as pool:
    for _ in range(ROUNDS):
        landings = coordinator.landings
        candidates = [(index, landing.descriptor) for index, landing in enumerate(landings)]
        for landing in pool.map(replica, coordinator.ask(candidates, q=REPLICAS)):
            coordinator.tell(*landing)

print(f"{len(coordinator)} morphologies; lowest {coordinator.best.energy:.2f} at {coordinator.best.descriptor}")
assert coordinator.best.energy < -397, "the wide funnel bottoms out at -396"
