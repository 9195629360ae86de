"""Whole learning curves to replay, as ``(n_configurations, n_steps)`` arrays in which larger is better."""

import csv
import hashlib
import pickle
from contextlib import contextmanager
from importlib import import_module
from unittest.mock import patch

import numpy as np

from networks import NETWORK_TASKS, network_curve, random_settings

RUN = 30
# The default patience was designed and fitted on these. The other tasks are held out.
FITTED_ON = ("resnet_c10", "alexnet", "ts_gru", "digits", "diabetes")


def published_tasks(folder):
    """The folder holds _tasks.csv and one CSV a task, with the columns config, step and value."""
    tasks = {}
    for task in csv.DictReader((folder / "_tasks.csv").read_text().splitlines()):
        rows = csv.DictReader((folder / f"{task['task']}.csv").read_text().splitlines())
        values = np.array([float(line["value"]) for line in rows]).reshape(int(task["configs"]), -1)
        tasks[task["task"]] = values if task["direction"] == "max" else -values
    return tasks


def network_tasks(cache, seed=0):
    """Each of the small networks, trained with 100 random settings."""
    for task in NETWORK_TASKS:
        if f"{task} {seed}" not in cache:
            rng = np.random.default_rng(seed)
            cache[f"{task} {seed}"] = -np.array([list(network_curve(task, **random_settings(rng))) for _ in range(100)])
    return {task: cache[f"{task} {seed}"] for task in NETWORK_TASKS}


def one_run(values, seed, order):
    return values[np.random.default_rng([seed, order]).permutation(len(values))[:RUN]]


def ends_of(curves):
    return np.where(np.isfinite(curves[:, -1]), curves[:, -1], -np.inf)


@contextmanager
def remembered_fits(file):
    """Yield a cache, in which the stopper keeps its fits meanwhile. A curve comes up in many runs."""
    module = import_module("funnel_bo.stopping.forecast")
    cache = pickle.loads(file.read_bytes()) if file and file.exists() else {}

    def remembering(fit):
        def remembered(family, steps, values, *settings):
            key = f"{fit.__name__} {settings} {hashlib.sha1(values.tobytes()).hexdigest()}"
            if key not in cache:
                cache[key] = fit(family, steps, values, *settings)
            return cache[key]

        return remembered

    with patch.multiple(module, extrapolate=remembering(module.extrapolate), fitted_end=remembering(module.fitted_end)):
        yield cache
    if file:
        file.write_bytes(pickle.dumps(cache))
