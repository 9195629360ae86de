"""Hamiltonian Monte Carlo and replica exchange, in one batch, with averages that can be differentiated."""

from funnel_bo.hmc.ensemble import UnevenWeightsWarning
from funnel_bo.hmc.sampler import Chains, sample
from funnel_bo.hmc.tempering import Ladder, temper

__all__ = ["Chains", "Ladder", "UnevenWeightsWarning", "sample", "temper"]
