"""Training the frequencies: solve the linear weights exactly, take one Adam step on the rest, and repeat."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from funnel_bo.rff.features import Features
from funnel_bo.rff.regression import Regression

# Inverse distances are in units of the largest, and gradients in units of their root mean square.
NOISE_VAR = 3e-6
GRAD_NOISE_VAR = 1e-4
_INITIAL_FREQUENCY = 1.5
_AMPLITUDE = 5.0
_FEWEST_ATOMS = 3
_MOST_ATOMS = 5
_RATE = 0.15
_WARM_UP = 0.05
# Many steps on random subsets generalise better than few on all frames, and bound the time.
_FRAMES_PER_STEP = 300
# Each step shrinks the frequencies towards zero, which keeps features few-body. Fewer frames need more.
_SHRINKAGE_FRAMES = 45
_LEAST_SHRINKAGE = 0.02
_MOST_SHRINKAGE = 0.18


def _local_frequencies(pairs: np.ndarray, inverse: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Each starts on the pairs within a few nearby atoms, so the model begins as a sum of few-body terms."""
    n = pairs.max() + 1
    closeness = np.zeros((n, n))
    closeness[pairs[:, 0], pairs[:, 1]] = closeness[pairs[:, 1], pairs[:, 0]] = inverse
    frequencies = np.zeros((count, len(pairs)))
    for row in frequencies:
        chosen = np.arange(n) == rng.integers(n)
        for _ in range(min(rng.integers(_FEWEST_ATOMS, _MOST_ATOMS + 1), n) - 1):
            weights = (closeness[chosen].max(0) + 1e-9) ** 2 * ~chosen
            chosen[rng.choice(n, p=weights / weights.sum())] = True
        within = chosen[pairs].all(1)
        row[within] = rng.normal(0, _INITIAL_FREQUENCY, within.sum())
    return frequencies


def _misfit(
    features: Features, weights: Tensor, inverse: Tensor, jacobian: Tensor, energies: Tensor, slopes: Tensor
) -> Tensor:
    angles = features.angles(inverse)
    scaled = features.amplitude * weights[:-1]
    energy = (angles.cos() @ scaled).sum(-1) + features.constant * weights[-1]
    per_image = angles.sin() @ (-scaled[:, None] * features.frequencies)
    by_pair = torch.zeros_like(inverse).index_add(1, features.images.flatten(), per_image.flatten(1))
    slope_errors = (jacobian @ by_pair.unsqueeze(-1)).squeeze(-1) - slopes
    return (energy - energies).square().sum() / NOISE_VAR + slope_errors.square().sum() / GRAD_NOISE_VAR


def train_features(
    pairs: np.ndarray,
    images: Tensor,
    rows: tuple[Tensor, Tensor, Tensor, Tensor],
    n_features: int,
    steps: int,
    rng: np.random.Generator,
    progress: Callable[[int, int], None] | None,
) -> tuple[Features, float]:
    """``rows`` are inverse distances, Jacobians, energies and slopes. Returns features in the data's own
    units, and the energy unit whose square multiplies `NOISE_VAR` and `GRAD_NOISE_VAR`."""
    inverse, jacobian, energies, slopes = rows
    centre = inverse.mean(0)[images].mean(0)
    reach = float(centre.max())
    unit = float(slopes.square().mean().sqrt()) or 1.0
    scaled = ((inverse - centre) / reach, jacobian / reach, (energies - energies.mean()) / unit, slopes / unit)
    data = [part.float() for part in scaled]
    start = _local_frequencies(pairs, centre.cpu().numpy(), n_features, rng), rng.uniform(0, 2 * math.pi, n_features)
    frequencies, phases = (data[0].new_tensor(values).requires_grad_() for values in start)
    features = Features(frequencies, phases, images, _AMPLITUDE * math.sqrt(2 / (n_features * len(images))), 1.0)
    optimiser = torch.optim.Adam([frequencies, phases], betas=(0.9, 0.99))
    shrinkage = min(max(_SHRINKAGE_FRAMES / len(energies), _LEAST_SHRINKAGE), _MOST_SHRINKAGE)
    chunk = max((2**18 if inverse.is_cpu else 2**26) // (n_features * len(images)), 1)
    for step in range(steps):
        order = torch.from_numpy(rng.permutation(len(energies))[:_FRAMES_PER_STEP]).to(inverse.device)
        batch = [part[order] for part in data]
        with torch.no_grad():
            regression = Regression.empty(features, NOISE_VAR, GRAD_NOISE_VAR, 0.0).add(features, *batch)
            weights = regression.weights.float()
            offset = regression.offset
            del regression  # with many features, its matrices fill the memory
        optimiser.zero_grad()
        with torch.enable_grad():
            # The weights are optimal, so their own dependence on the frequencies drops out of the gradient.
            for part in zip(*(tensor.split(chunk) for tensor in batch), strict=True):
                _misfit(features, weights, part[0], part[1], part[2] - offset, part[3]).backward()
        torch.nn.utils.clip_grad_norm_([frequencies, phases], 1.0)
        rate = _RATE * min((step + 1) / (_WARM_UP * steps), 0.5 + 0.5 * math.cos(math.pi * step / steps))
        optimiser.param_groups[0]["lr"] = rate
        with torch.device("cpu"):  # torch 2.11 would put Adam's step count on the default device
            optimiser.step()
        with torch.no_grad():
            frequencies.copy_(torch.nn.functional.softshrink(frequencies, shrinkage * rate))
        if progress is not None:
            progress(step + 1, steps)
    real = frequencies.detach().double() / reach
    shifted = phases.detach().double() - real @ centre
    return replace(features, frequencies=real, phases=shifted, amplitude=unit * features.amplitude, constant=unit), unit
