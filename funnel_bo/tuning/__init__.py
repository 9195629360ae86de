"""Tuning any gin-configured program. Import this before parsing its gin files."""

from funnel_bo.tuning import statements
from funnel_bo.tuning.driver import NoTrialSucceeded, tune_hyperparameters
from funnel_bo.tuning.pruner import LCModelPruner
from funnel_bo.tuning.sampler import LogEISampler
from funnel_bo.tuning.space import search_space
from funnel_bo.tuning.statements import read_config

__all__ = ["LCModelPruner", "LogEISampler", "NoTrialSucceeded", "read_config", "search_space", "tune_hyperparameters"]

statements.install()
