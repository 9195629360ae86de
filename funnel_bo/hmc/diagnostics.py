"""Split R-hat and effective sample size of ``(n_samples, n_chains, ...)`` draws (Gelman et al., BDA3, 11.4-5)."""

import torch
from torch import Tensor

_DIAGNOSED_ATOMS = 16


def _halves(draws: Tensor) -> Tensor:
    half = len(draws) // 2
    return torch.cat([draws[:half], draws[len(draws) - half :]], 1)


def _variances(draws: Tensor) -> tuple[Tensor, Tensor]:
    """Within chains, and the estimate that includes the spread between them."""
    within = draws.var(0).mean(0)
    return within, within * (len(draws) - 1) / len(draws) + draws.mean(0).var(0)


def split_r_hat(draws: Tensor) -> Tensor:
    """Near 1 when all chains, and both halves of each, agree. NaN for fewer than four samples."""
    if len(draws) < 4:
        return draws.new_full(draws.shape[2:], torch.nan)
    within, pooled = _variances(_halves(draws))
    return (pooled / within).sqrt()


def effective_sample_size(draws: Tensor) -> Tensor:
    """Over all chains, with the autocorrelations cut by Geyer's initial monotone sequence."""
    if len(draws) < 4:
        return draws.new_full(draws.shape[2:], torch.nan)
    draws = _halves(draws)
    (n, chains) = draws.shape[:2]
    (within, pooled) = _variances(draws)
    power = torch.fft.rfft(draws - draws.mean(0), 2 * n, dim=0).abs().square()
    autocovariance = torch.fft.irfft(power, dim=0)[:n].mean(1) / (n - 1)
    correlation = 1 - (within - autocovariance) / pooled
    pairs = correlation[: n - n % 2].unflatten(0, (-1, 2)).sum(1).clamp_min(0).cummin(0).values
    return n * chains / (2 * pairs.sum(0) - 1).clamp_min(0.1)


def structure_r_hat(positions: Tensor, free: Tensor, has_atoms: bool) -> float:
    """The worst split R-hat over distances among the first atoms, or over coordinates if there are no atoms."""
    if has_atoms and positions.shape[-2] > 1:
        atoms = torch.argsort(-free[:, 0], stable=True)[:_DIAGNOSED_ATOMS]
        first, second = atoms[torch.triu_indices(len(atoms), len(atoms), 1, device=free.device)]
        thinned = positions[:: max(len(positions) // 500, 1)]
        draws = (thinned[:, :, first] - thinned[:, :, second]).norm(dim=-1)[..., free[first, 0] > 0]
    else:
        draws = positions[:, :, free > 0]
    return float(split_r_hat(draws).max())
