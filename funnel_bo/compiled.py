"""How this package compiles with numba, and the small pieces that all compiled code shares."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numba.core import event

Function = TypeVar("Function", bound=Callable[..., Any])

# Fast math without its promise of no NaNs or infinities: failed evaluations must stay detectable.
_OPTIONS = {"fastmath": {"reassoc", "contract", "arcp", "nsz"}, "error_model": "numpy"}


def jit(function: Function) -> Function:
    """Compile on first use, cache on disk, and release the GIL."""
    return cast(Function, numba.njit(cache=True, nogil=True, **_OPTIONS)(function))


def helper(function: Function) -> Function:
    """For functions that only compiled code calls. Skipping the Python wrapper shortens compilation."""
    return cast(Function, numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS)(function))


def inlined(function: Function) -> Function:
    """A `helper` that is pasted into its callers, so that their loops vectorise."""
    return cast(Function, numba.njit(inline="always", **_OPTIONS)(function))


@contextmanager
def on_first_compilation(announce: Callable[[], None]) -> Iterator[None]:
    """Call ``announce`` once if anything has to be compiled rather than read from the cache."""

    class Listener(event.Listener):
        announced = False

        def on_start(self, _: event.Event) -> None:
            if not self.announced:
                self.announced = True
                announce()

        def on_end(self, _: event.Event) -> None:
            pass

    with event.install_listener("numba:compile", Listener()):
        yield


@inlined
def squared_distance(a: np.ndarray, i: int, b: np.ndarray, j: int) -> float:
    """Between row i of ``a`` and row j of ``b``, both ``(n, 3)``."""
    x, y, z = a[i, 0] - b[j, 0], a[i, 1] - b[j, 1], a[i, 2] - b[j, 2]
    return x * x + y * y + z * z


@helper
def uniform(state: np.ndarray) -> float:
    """The next number in [0, 1) from SplitMix64. ``state`` is one uint64, so no global generator is used."""
    state[0] += np.uint64(0x9E3779B97F4A7C15)
    z = state[0]
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return ((z ^ (z >> np.uint64(31))) >> np.uint64(11)) * 2.0**-53


def stream(rng: np.random.Generator) -> np.ndarray:
    """A state for `uniform`, drawn from ``rng``."""
    return rng.bit_generator.random_raw(1)
