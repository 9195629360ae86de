"""How this package compiles with numba, and the small pieces that all compiled code shares."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeVar, cast

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils, event
from numba.extending import intrinsic

Function = TypeVar("Function", bound=Callable[..., Any])

# No fast math: it lets freshly compiled and cached copies of a function round differently, and then one seed
# no longer gives one result. Loops vectorise without it if they sum into arrays or call `dot`.
_OPTIONS = {"error_model": "numpy"}
_LANES = 8


def jit(function: Function) -> Function:
    """Compile on first use, cache on disk, and release the GIL."""
    try:
        return cast(Function, numba.njit(cache=True, nogil=True, **_OPTIONS)(function))
    except RuntimeError:  # numba may write neither beside the source nor in the user's cache
        _warn_of_no_cache()
        return cast(Function, numba.njit(nogil=True, **_OPTIONS)(function))


@cache
def _warn_of_no_cache() -> None:
    logging.getLogger(__name__).warning(
        "compiled code cannot be kept, so every run will compile again; set NUMBA_CACHE_DIR to a writable folder"
    )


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


@intrinsic
def multiply_add(context: Any, a: Any, b: Any, c: Any) -> Any:
    """a b + c, in one instruction where the processor has it."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        kind = ir.FunctionType(ir.DoubleType(), [ir.DoubleType()] * 3)
        return builder.call(cgutils.get_or_insert_function(builder.module, kind, "llvm.fmuladd.f64"), arguments)

    return numba.float64(numba.float64, numba.float64, numba.float64), generate


@intrinsic
def _dot_in_lanes(context: Any, a: Any, b: Any, blocks: Any) -> Any:
    """The dot product of the first ``blocks * _LANES`` numbers, summed lane by lane."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        lanes = ir.VectorType(ir.DoubleType(), _LANES)
        starts = [context.make_array(a)(context, builder, array).data for array in arguments[:2]]
        sums = cgutils.alloca_once_value(builder, ir.Constant(lanes, [0.0] * _LANES))
        with cgutils.for_range(builder, arguments[2]) as loop:
            places = [builder.gep(builder.bitcast(start, lanes.as_pointer()), [loop.index]) for start in starts]
            product = builder.fmul(*(builder.load(place, align=8) for place in places))
            builder.store(builder.fadd(builder.load(sums), product), sums)
        parts = [builder.extract_element(builder.load(sums), ir.IntType(32)(lane)) for lane in range(_LANES)]
        while len(parts) > 1:
            parts = [builder.fadd(*pair) for pair in zip(parts[::2], parts[1::2], strict=True)]
        return parts[0]

    return numba.float64(numba.float64[::1], numba.float64[::1], numba.int64), generate


@helper
def dot(a: np.ndarray, b: np.ndarray) -> float:
    """Of contiguous vectors, summed in an order that no compiler or BLAS may change."""
    total = _dot_in_lanes(a, b, len(a) // _LANES)
    for index in range(len(a) - len(a) % _LANES, len(a)):
        total += a[index] * b[index]
    return total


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


@helper
def root_of(parents: np.ndarray, i: int) -> int:
    """The representative of i in a union-find forest, whose paths it shortens."""
    while parents[i] != i:
        parents[i] = parents[parents[i]]
        i = parents[i]
    return i
