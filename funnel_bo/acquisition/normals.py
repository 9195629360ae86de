"""Quasi-random normals for Monte Carlo acquisitions."""

import math
from functools import lru_cache

import numpy as np
import torch
from scipy.special import ndtri
from scipy.stats import qmc
from torch import Tensor

from funnel_bo._support.tensors import moved

_BLOCK = 64


@lru_cache(maxsize=4)
def _block(count: int, seed: int, block: int) -> np.ndarray:
    rng = np.random.default_rng([seed, block])
    points = qmc.Sobol(_BLOCK, seed=rng).random_base2(math.ceil(math.log2(count)))
    # Shuffled, because blocks in the same order would be correlated.
    return ndtri(rng.permutation(points)[:count].clip(1e-10, 1 - 1e-10))


def sobol_normals(count: int, width: int, seed: int, like: Tensor) -> Tensor:
    """``(count, width)`` normals. Columns come in blocks, so each is the same at any width."""
    blocks = [_block(count, seed, block) for block in range(-(-width // _BLOCK))]
    normals = np.hstack([blocks[0][:, :width], *blocks[1:]])[:, :width]
    return moved(torch.from_numpy(normals), like.device).to(like.dtype)
