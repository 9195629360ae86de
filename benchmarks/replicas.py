"""Decisions for thousands of replicas, in milliseconds, and through the server, in decisions a second.

    python benchmarks/replicas.py [decisions] [batch] [server] [--device cpu] [--policy NAME]

There are 400 landings of 8 sin(5 x0) + 10 (x1 - 0.3)^2 on the 5-simplex, and hyperparameters are the defaults. A
decision is a tell and then an ask for one. Its time is a mean, since refits and compressions fall on a few.
"""

import harness  # isort: skip

import argparse
import copy
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import torch

import funnel_bo
from funnel_bo import Coordinator, FunnelModel, FunnelModelBatch
from funnel_bo.acquisition import Gibbon

GIVEN = (0.15, 20.0, 0.01)
CLIENTS = 4
DECISIONS_PER_CLIENT = 750


def energy(x):
    return 8 * np.sin(5 * x[..., 0]) + 10 * (x[..., 1] - 0.3) ** 2


def compositions(*shape, seed=0):
    return np.random.default_rng(seed).dirichlet(np.ones(5), shape)


def inform(coordinator):
    for row in compositions(400):
        coordinator.tell(row, energy(row))
    return coordinator


def decide(coordinator, table, tickets, count, clock=time.perf_counter, **options):
    """Milliseconds of each of ``count`` decisions, which keep as many tickets open."""
    times = []
    for _ in range(count):
        started = clock()
        ticket = tickets.pop(0)
        coordinator.tell(ticket.descriptor, energy(np.array(ticket.descriptor)), ticket=ticket)
        tickets += coordinator.ask(table, **options)
        times.append(1e3 * (clock() - started))
    return times


def decisions(device, count=600, **options):
    clock = harness.clock_for(device)
    informed = inform(Coordinator(device=device))
    informed.predict(compositions(1))
    for pending in (1024, 4096):
        coordinator = copy.deepcopy(informed)
        table = list(enumerate(compositions(2 * pending, seed=1)))
        times = decide(coordinator, table, coordinator.ask(table, pending, **options), count, clock, **options)
        name = f"tell, then ask for one; {pending:,} pending, {2 * pending:,} candidates"
        yield name, f"{harness.figure(statistics.mean(times))} (median {harness.figure(statistics.median(times))})"
    held = {}

    def prepare():
        held["coordinator"] = copy.deepcopy(informed)

    times = harness.measure(lambda: held["coordinator"].ask(table, 4096, **options), clock=clock, prepare=prepare)
    yield "ask for 4,096 of 8,192", harness.spread(times)
    points = compositions(4096, seed=1)
    picks = [ticket.source for ticket in informed.ask(list(enumerate(points)), 256, **options)]
    yield "share of 256 picks in the worse half", f"{np.mean(energy(points[picks]) > np.median(energy(points))):.0%}"


def one_by_one(device, n_models):
    timed = min(n_models, 128)
    x = compositions(timed, 100)
    table = torch.from_numpy(compositions(256, seed=1)).to(device)
    models = [FunnelModel(*GIVEN, device=device) for _ in x]
    for model, rows in zip(models, x, strict=True):
        model.observe(rows, energy(rows))
    times = harness.measure(
        lambda: [Gibbon(m, table).select(table, 8) for m in models], clock=harness.clock_for(device)
    )
    return harness.spread([time * n_models / timed for time in times])


def batch(device, n_models=1024, n_fitted=128):
    x = compositions(n_models, 100)
    table = torch.from_numpy(compositions(256, seed=1)).to(device)
    clock = harness.clock_for(device)
    models = FunnelModelBatch(n_models, *GIVEN, device=device)
    models.observe(x, energy(x))
    name = f"{n_models:,} models of 100 points choose 8 of 256"
    yield f"{name} by GIBBON, in a loop (from at most 128)", one_by_one(device, n_models)
    for policy in ("gibbon", "thompson"):
        times = harness.measure(lambda policy=policy: models.select(table, 8, policy), clock=clock)
        yield f"{name} by `{policy}`, as a batch", harness.spread(times)
    times = harness.measure(
        lambda: FunnelModelBatch(n_fitted, device=device).observe(x[:n_fitted], energy(x[:n_fitted])),
        clock=clock,
        least=1,
    )
    yield f"{n_fitted:,} models of 100 points observe and fit", harness.spread(times)


def _client(folder, tickets):
    remote = funnel_bo.RemoteCoordinator.from_folder(folder)
    started = time.time()
    spent = time.process_time()
    times = decide(remote, "pool", tickets, DECISIONS_PER_CLIENT)
    return started, time.time(), times, time.process_time() - spent


def server(device):
    import psutil

    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(CLIENTS) as pool:
        command = [sys.executable, "-m", "funnel_bo", "serve", folder, "--device", device]
        process = subprocess.Popen(command, stderr=subprocess.DEVNULL)
        try:
            remote = inform(funnel_bo.RemoteCoordinator.from_folder(folder))
            table = list(enumerate(compositions(2048, seed=1)))
            remote.put_table("pool", table)
            tickets = remote.ask("pool", 1024)
            before = sum(psutil.Process(process.pid).cpu_times()[:2])
            runs = list(pool.map(_client, [folder] * CLIENTS, [tickets[k::CLIENTS] for k in range(CLIENTS)]))
            starts, ends, times, clients = zip(*runs, strict=True)
            spent = (sum(psutil.Process(process.pid).cpu_times()[:2]) - before, sum(clients))
            rate = CLIENTS * DECISIONS_PER_CLIENT / (max(ends) - min(starts))
            yield (
                f"served, 1,024 pending, a named table of 2,048, {CLIENTS} clients: decisions a second",
                harness.figure(rate),
            )
            yield "the same: median and longest milliseconds", f"{np.median(times):.3g}, {np.max(times):.3g}"
            each = (harness.figure(1e3 * seconds / np.size(times)) for seconds in spent)
            yield "the same: CPU milliseconds a decision, in the server and in the client", ", ".join(each)
            times = decide(remote, table, remote.pending, 200)
            yield (
                "served, one client that passes the list itself: decisions a second",
                harness.figure(1e3 / np.mean(times)),
            )
        finally:
            process.kill()
            process.wait()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", default=["decisions", "batch", "server"])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--policy", help="instead of the default")
    parser.add_argument("--count", type=int, default=600, help="of decisions")
    options = parser.parse_args()
    asked = {"policy": options.policy} if options.policy else {}
    parts = {"decisions": lambda device: decisions(device, options.count, **asked), "batch": batch, "server": server}
    harness.describe_machine("torch")
    harness.header("job", options.device)
    for part in options.parts:
        for cells in parts[part](options.device):
            harness.row(*cells)


if __name__ == "__main__":
    main()
