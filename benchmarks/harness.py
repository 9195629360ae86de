"""What the benchmarks share: one thread, CPU-time measurement and Markdown tables.

Import this first: the thread limits must be set before NumPy and torch load.
"""

import os
import platform
import statistics
import time
from importlib.metadata import version
from pathlib import Path

for variable in ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
    os.environ.setdefault(variable, "1")


def describe_machine(*packages):
    info = Path("/proc/cpuinfo")
    names = [line for line in info.read_text().splitlines() if "model name" in line] if info.exists() else []
    cpu = names[0].split(":")[1].strip() if names else platform.processor()
    print(f"{cpu}, Python {platform.python_version()}, " + ", ".join(f"{p} {version(p)}" for p in packages) + "\n")


class Unrun(float):
    """Returned by a job that ran only a part: the milliseconds estimated for the rest."""


def clock_for(device):
    """CPU time; on a GPU, the time until the queued work is done."""
    if not str(device).startswith("cuda"):
        return time.process_time
    import torch

    def wall():
        torch.cuda.synchronize()
        return time.perf_counter()

    return wall


def measure(job, seconds=1.0, clock=time.process_time, prepare=None, least=3):
    """Milliseconds of each call of ``job``, after a warm-up. A job of over three seconds runs once."""
    times = []
    started = clock()
    while len(times) <= least or (clock() - started < seconds and len(times) < 2000):
        if prepare:
            prepare()
        before = clock()
        outcome = job()
        times.append(1e3 * (clock() - before) + (outcome if isinstance(outcome, Unrun) else 0))
        if clock() - before > 3:
            return times[-1:]
    return times[1:]


def figure(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def spread(times):
    """The median, and half the interquartile range as a share of it."""
    if len(times) == 1:
        return f"{figure(times[0])} (one run)"
    low, middle, high = statistics.quantiles(times, n=4, method="inclusive")
    return f"{figure(middle)} ±{(high - low) / 2 / middle:.0%}"


def header(*names):
    row(*names)
    print("|---" + "|--:" * (len(names) - 1) + "|")


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
