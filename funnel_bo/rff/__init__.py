"""Random-feature energy models, of one molecule and of any atoms, fitted to energies and forces."""

from funnel_bo.rff.exact import ExactGP, InverseDistanceKernel
from funnel_bo.rff.local.model import LocalRFFModel
from funnel_bo.rff.model import RFFModel

__all__ = ["ExactGP", "InverseDistanceKernel", "LocalRFFModel", "RFFModel"]
