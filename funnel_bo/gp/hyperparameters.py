"""Everything other than the observations that a posterior depends on."""

from dataclasses import dataclass

from funnel_bo._support import checks

# The least noise, as a share of the amplitude. Its square stays well above the kernel's rounding error.
NOISE_FLOOR = 1e-5
# Squares of the hyperparameters must fit in float64.
_SMALLEST, _LARGEST = 1e-100, 1e100


@dataclass(frozen=True)
class Hyperparameters:
    length_scale: float
    amplitude: float
    noise: float
    prior_mean: float | None = None  # None: the mean of the stored energies

    def __post_init__(self) -> None:
        for name in ("length_scale", "amplitude", "noise"):
            value = checks.positive(name, getattr(self, name))
            if not _SMALLEST <= value <= _LARGEST:
                raise ValueError(f"{name} must be from {_SMALLEST:g} to {_LARGEST:g}, got {value:g}")
            object.__setattr__(self, name, value)
        if self.prior_mean is not None:
            object.__setattr__(self, "prior_mean", checks.finite("prior_mean", self.prior_mean))

    @property
    def noise_var(self) -> float:
        """The noise variance in use, with the floor applied."""
        return max(self.noise, NOISE_FLOOR * self.amplitude) ** 2

    @property
    def noise_share(self) -> float:
        return self.noise_var / self.amplitude**2
