"""SciPy's L-BFGS-B around a torch objective."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from scipy.optimize import OptimizeResult, minimize
from threadpoolctl import ThreadpoolController

_thread_pools = cache(ThreadpoolController)


def minimise_in_box(
    value_and_gradient: Callable[[np.ndarray], tuple[float, np.ndarray]],
    start: np.ndarray,
    bounds: Any,
    **options: Any,
) -> OptimizeResult:
    # SciPy's idle BLAS threads spin against torch's, which made each step ten times slower.
    with _thread_pools().limit(limits=1, user_api="blas"):
        return minimize(value_and_gradient, start, method="L-BFGS-B", jac=True, bounds=bounds, options=options)
