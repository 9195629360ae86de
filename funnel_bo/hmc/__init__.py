"""Hamiltonian Monte Carlo, with all chains in one batch."""

from funnel_bo.hmc.sampler import Chains, sample

__all__ = ["Chains", "sample"]
