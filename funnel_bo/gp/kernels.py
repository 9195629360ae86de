"""The two kernels. Each is exp(-|u - v|^2 / (2 l^2)) in its own embedding u of the descriptor."""

import math
from typing import Any, ClassVar, Self

import torch
from botorch.sampling.pathwise.features.generators import GenKernelFeatures
from botorch.sampling.pathwise.features.maps import KernelFeatureMap
from botorch.sampling.pathwise.utils import SineCosineTransform, TensorTransform
from botorch.utils.sampling import draw_sobol_normal_samples
from gpytorch import Module
from gpytorch.kernels import Kernel
from torch import Tensor
from torch.nn.functional import pad

# Coordinates are scaled so that the correlation is 2^-|a - b|^2: exp2 is three times faster than exp.
COORDINATE_SCALE = math.sqrt(0.5 / math.log(2))
# The expansion |a|^2 - 2ab + |b|^2 errs by eps |a|^2. Beyond this |a|^2, take differences instead.
WIDE_SQUARED_RADIUS = 2e3
_MOST_PAIRS = 2**30  # in one call: CUDA's cdist fails at 2^31
# A share this far below zero is rounding (float32's included), not a negative count.
_ROUNDING = 1e-6
# The powers of the shares that `HellingerKernel` can compare. Only a fit chooses the second.
ROOTS = 0.5
SHARES = 1.0
_FACE_SLOPE = 10.0  # of the square root's secant from 0 to a share of 1%


def lifted(coordinates: Tensor) -> Tensor:
    """``(..., n, d) -> (..., n, d + 2)``: the columns [2b, -1, -|b|^2] that `correlation` multiplies by."""
    squared = coordinates.square().sum(-1, keepdim=True)
    return torch.cat([pad(2 * coordinates, (0, 1), value=-1.0), -squared], -1)


def _distances(a: Tensor, b: Tensor) -> Tensor:
    pairs_per_row = math.prod(torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])) * b.shape[-2]
    parts = a.split(max(_MOST_PAIRS // max(pairs_per_row, 1), 1), -2)
    distances = [torch.cdist(part, b, compute_mode="donot_use_mm_for_euclid_dist") for part in parts]
    return distances[0] if len(parts) == 1 else torch.cat(distances, -2)


def correlation(coordinates: Tensor, others_lifted: Tensor, wide: bool) -> Tensor:
    """2^-|a - b|^2 between ``(..., m, d)`` coordinates and ``(..., n, d + 2)`` lifted ones."""
    if wide:
        return _distances(coordinates, 0.5 * others_lifted[..., :-2]).square().neg_().exp2_()
    squared = coordinates.square().sum(-1, keepdim=True)
    return (torch.cat([coordinates, squared, torch.ones_like(squared)], -1) @ others_lifted.mT).exp2_()


class CountsEdits(Module):
    """GPyTorch's setters write through ``.data``, which no counter sees. Off the CPU, counters are all we read."""

    def initialize(self, **values: Any) -> Self:
        super().initialize(**values)
        for parameter in self.parameters(recurse=False):
            torch.autograd.graph.increment_version(parameter)
        return self


class DescriptorKernel(CountsEdits, Kernel):
    """A unit-amplitude Gaussian kernel on an embedding of the descriptor.

    It is not an ``RBFKernel``: BoTorch would then draw pathwise features without the embedding.
    """

    has_lengthscale = True
    metric: ClassVar[str]
    is_of_shares: ClassVar[bool] = False  # then the embedding has a power, and its dimensions have one unit
    power = ROOTS

    @staticmethod
    def normalise(descriptors: Tensor) -> Tensor:
        """The form in which two descriptors count as the same."""
        return descriptors

    @staticmethod
    def embed(descriptors: Tensor, power: float | Tensor = ROOTS) -> Tensor:
        """``power`` is one number, or ``(n_models, 1)`` for a batch."""
        return descriptors

    @staticmethod
    def refused(descriptors: Tensor) -> Tensor:
        """Which rows lie outside the kernel's domain. Non-finite rows do not count."""
        return torch.zeros_like(descriptors[..., 0], dtype=torch.bool)

    @classmethod
    def check(cls, descriptors: Tensor, allow_zero: bool = False) -> None:
        """Raise on the first refused row. This reads values, so it waits for the device."""

    @classmethod
    def paired(cls, x1: Tensor, x2: Tensor, length_scale: Tensor | float, power: float | Tensor) -> Tensor:
        """The kernel between each row of ``x1`` and the matching row of ``x2``."""
        return torch.exp(-0.5 * ((cls.embed(x1, power) - cls.embed(x2, power)) / length_scale).square().sum(-1))

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **params: Any) -> Tensor:
        if params.get("last_dim_is_batch"):
            raise ValueError(f"{type(self).__name__} does not support last_dim_is_batch")
        if diag:
            return self.paired(x1, x2, self.lengthscale, self.power)
        a, b = (self.embed(x, self.power) * (COORDINATE_SCALE / self.lengthscale) for x in (x1, x2))
        origin = b.detach().nanmean(-2, keepdim=True).nan_to_num()
        a, b = a - origin, b - origin
        wide = b.is_cpu and bool((b.square().sum(-1) > WIDE_SQUARED_RADIUS).any())
        return correlation(a, lifted(b), wide)


class EuclideanKernel(DescriptorKernel):
    """k = exp(-|x - y|^2 / (2 l^2)), for descriptors that are not compositions."""

    metric = "euclidean"


class HellingerKernel(DescriptorKernel):
    """k = exp(-H^2 / l^2), H^2 = sum((sqrt p - sqrt q)^2) / 2, on descriptors normalised to sum 1.

    With a power of 1, the shares take the place of their roots.
    """

    metric = "hellinger"
    is_of_shares = True

    @staticmethod
    def normalise(descriptors: Tensor) -> Tensor:
        # The clamp keeps the square root's gradient finite on the faces of the simplex.
        counts = descriptors.clamp_min(1e-100)
        return counts / counts.sum(-1, keepdim=True)

    @staticmethod
    def embed(descriptors: Tensor, power: float | Tensor = ROOTS) -> Tensor:
        shares = HellingerKernel.normalise(descriptors)
        if isinstance(power, Tensor):
            power = power.unsqueeze(-1)
            embedded = shares.sqrt().where(power == ROOTS, shares)
        else:
            embedded = shares.sqrt() if power == ROOTS else shares
        if not descriptors.requires_grad:
            return embedded
        # On a face a root's slope is infinite and the clamp's is zero, which would trap an optimiser there.
        # This term is zero in value and gives a finite slope of the right sign.
        fixed = descriptors.detach()
        slope = 1 + (power == ROOTS) * (_FACE_SLOPE - 1)
        return embedded + (descriptors - fixed) * (fixed <= 0) * slope / fixed.sum(-1, True).clamp_min(1e-12)

    @staticmethod
    def refused(descriptors: Tensor) -> Tensor:
        lowest = descriptors.amin(-1)
        total = descriptors.sum(-1)
        return ((lowest < -_ROUNDING * total) | (total <= 0)) & total.isfinite()

    @classmethod
    def check(cls, descriptors: Tensor, allow_zero: bool = False) -> None:
        descriptors = descriptors.detach()
        lowest = descriptors.min().item() if descriptors.numel() else 1
        if lowest > 0 or (lowest == 0 and descriptors.any(-1).all()):
            return
        refused = cls.refused(descriptors)
        if allow_zero:
            refused &= descriptors.any(-1)
        if refused.any():
            raise ValueError(
                f"descriptor {descriptors[refused][0].tolist()} is negative or all zero, so it is not a "
                "composition; use FunnelModel.new_euclidean (metric='euclidean') for such descriptors"
            )


KERNELS: dict[str, type[DescriptorKernel]] = {k.metric: k for k in (HellingerKernel, EuclideanKernel)}


class _ScaledEmbedding(TensorTransform):
    def __init__(self, kernel: DescriptorKernel) -> None:
        super().__init__()
        self.kernel = kernel

    def forward(self, values: Tensor) -> Tensor:
        return self.kernel.embed(values, self.kernel.power) / self.kernel.lengthscale


@GenKernelFeatures.register(DescriptorKernel)
def _fourier_features(kernel: DescriptorKernel, *, num_inputs: int, num_outputs: int) -> KernelFeatureMap:
    """Random Fourier features in the embedding, for BoTorch's pathwise sampling."""
    if num_outputs % 2:
        raise ValueError(f"the number of features must be even, got {num_outputs}")
    like = kernel.lengthscale
    count = kernel.batch_shape.numel() * num_outputs // 2
    weight = draw_sobol_normal_samples(n=count, d=num_inputs, device=like.device, dtype=like.dtype)
    return KernelFeatureMap(
        kernel=kernel,
        weight=weight.reshape(*kernel.batch_shape, num_outputs // 2, num_inputs),
        input_transform=_ScaledEmbedding(kernel),
        output_transform=SineCosineTransform(like.new_tensor(math.sqrt(2 / num_outputs))),
    )
