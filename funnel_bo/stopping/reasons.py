"""Why a trial was stopped."""

from enum import StrEnum


class Reason(StrEnum):
    NOT_FINITE = "the objective is not finite"
    MAX_STEPS = "max_steps reached"
    CONVERGED = "converged: no gain within the patience"
    OUTLIER = "an outlier among the trials at this step"
    FORECAST = "forecast to end below the best trial"
