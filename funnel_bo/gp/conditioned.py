"""A posterior with a few more observations, as a differentiable update that leaves its parent alone."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.linalg import solve_triangular

from funnel_bo.gp.posterior import Posterior
from funnel_bo.gp.projection import Projection


@dataclass(frozen=True)
class Conditioned:
    parent: "Posterior | Conditioned"
    added: Projection  # the parent at the q added points
    corner: Tensor  # (..., q, q); the new corner of the Cholesky factor
    whitened_residuals: Tensor  # (..., q, 1)

    @staticmethod
    def on(
        parent: "Posterior | Conditioned", descriptors: Tensor, energies: Tensor, noise_var: Tensor
    ) -> "Conditioned":
        """Add ``(..., q, d)`` descriptors with ``(..., q)`` energies and noise variances; axes broadcast."""
        added = parent.project(descriptors)
        schur = added.covariance_share(added) + torch.diag_embed(noise_var / added.amplitude**2)
        corner = torch.linalg.cholesky_ex(schur).L
        residuals = solve_triangular(corner, (energies - added.mean).unsqueeze(-1), upper=False)
        return Conditioned(parent, added, corner, residuals)

    def project(self, descriptors: Tensor) -> Projection:
        before = self.parent.project(descriptors)
        extra = solve_triangular(self.corner.mT, before.covariance_share(self.added), upper=True, left=False)
        return replace(
            before,
            whitened=torch.cat([before.whitened.expand(*extra.shape[:-1], -1), extra], -1),
            mean=before.mean + (extra @ self.whitened_residuals).squeeze(-1),
        )
