"""Acquisitions for minimisation: formulas on tensors, greedy batches, and BoTorch wrappers."""

from funnel_bo.acquisition.simplex import optimize_on_simplex
from funnel_bo.acquisition.wrappers import (
    ExpectedImprovement,
    Gibbon,
    LogExpectedImprovement,
    MaxValueEntropy,
    qExpectedImprovement,
)

__all__ = [
    "ExpectedImprovement",
    "Gibbon",
    "LogExpectedImprovement",
    "MaxValueEntropy",
    "optimize_on_simplex",
    "qExpectedImprovement",
]
