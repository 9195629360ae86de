"""Ending a trial early when its learning curve is not heading above the best."""

from funnel_bo.stopping.forecast import Forecast
from funnel_bo.stopping.reasons import Reason
from funnel_bo.stopping.stopper import LCModelStopper

__all__ = ["Forecast", "LCModelStopper", "Reason"]
