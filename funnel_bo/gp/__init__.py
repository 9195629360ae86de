"""The exact Gaussian process: kernels, the growing factor, snapshots and the BoTorch model."""

from funnel_bo.gp.kernels import EuclideanKernel, HellingerKernel

__all__ = ["EuclideanKernel", "HellingerKernel"]
