import math

import numpy as np
import pytest
from numba.core.caching import _CacheLocator

from funnel_bo._support.compiled import dot, jit


def dot_from_python(a, b):
    return dot(a, b)


def sum_in_order(values):
    total = 0.0
    for index in range(len(values)):
        total += values[index]
    return total


@pytest.mark.parametrize("size", [0, 3, 8, 229])
def test_dot_agrees_with_an_exact_sum(size):
    a, b = np.random.default_rng(size).normal(size=(2, size))
    assert jit(dot_from_python)(a, b) == pytest.approx(math.fsum(a * b), abs=1e-13)


def test_compiled_arithmetic_is_not_reordered():
    """Reordering would let cached and freshly compiled code, and so two workers, round differently."""
    values = np.random.default_rng(0).normal(size=1000) * 10.0 ** np.linspace(-8, 8, 1000)[::-1]
    assert jit(sum_in_order)(values) == sum_in_order(values)


def test_code_still_runs_where_no_folder_is_writable(monkeypatch, caplog):
    def refuse(_):
        raise PermissionError

    monkeypatch.setattr(_CacheLocator, "ensure_cache_path", refuse)
    assert jit(sum_in_order)(np.arange(4.0)) == 6 and "NUMBA_CACHE_DIR" in caplog.text
