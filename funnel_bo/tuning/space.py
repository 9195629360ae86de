"""The search space that the present gin bindings describe."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import gin
from optuna.distributions import BaseDistribution

from funnel_bo.tuning import statements
from funnel_bo.tuning.spellings import Dimension, Fixed, meaning, spelling
from funnel_bo.tuning.statements import HYPERPARAMETER, TUNER, Key, Statement, name_of, resolved, statements_of

logger = logging.getLogger(__name__)


@gin.configurable(module="funnel_bo")
def hyperparameter(class_to_tune: Any = None, **ranges: Any) -> None:
    """The name under which a gin file gives ranges. It is never called."""


@dataclass
class Space:
    dimensions: dict[Key, Dimension] = field(default_factory=dict)
    fixed: dict[Key, Any] = field(default_factory=dict)
    pinned: dict[Key, Any] = field(default_factory=dict)  # bound directly by the user, which beats the others

    @property
    def distributions(self) -> dict[str, BaseDistribution]:
        return {name_of(key): dimension.distribution for key, dimension in self.dimensions.items()}

    def description(self) -> dict[str, str]:
        """Each parameter's range or value, as text."""
        ranges = {name: spelling(distribution) for name, distribution in self.distributions.items()}
        return ranges | {name_of(key): repr(value) for key, value in (self.fixed | self.pinned).items()}

    def bind(self, params: dict[str, Any]) -> None:
        chosen = {key: dimension.value(params[name_of(key)]) for key, dimension in self.dimensions.items()}
        statements.bind_tuned(self.fixed | chosen)

    def add(self, said: list[Statement], target: Any) -> None:
        with _blaming(said[-1]):
            scope, selector = target.config_key
            key = statements.checked_key(scope, selector, said[-1].key[2])
            if key in self.dimensions | self.fixed | self.pinned:
                raise ValueError(f"another scope also sets {name_of(key)}")
        meanings = {}
        for statement in said:
            with _blaming(statement):
                meanings[statement] = meaning(resolved(statement.value))
        # A binding in an outer scope reaches the class too.
        scopes = ["/".join(target.scopes[:depth]) for depth in range(len(target.scopes) + 1)]
        direct = [statement for scope in scopes for statement in statements_of((scope, *key[1:]))]
        winner = (direct or [s for s in said if isinstance(meanings[s], Fixed)] or said)[-1]
        for statement in said:
            if statement is not winner and isinstance(meanings[statement], Dimension):
                logger.warning("%s is shadowed by %s", statement, winner)
        if direct:
            self.pinned[key] = resolved(winner.value)
            if winner.key != key:  # an earlier run's value in the inner scope would hide it
                self.fixed[key] = winner.value
        elif isinstance(chosen := meanings[winner], Fixed):
            self.fixed[key] = chosen.value
        else:
            self.dimensions[key] = chosen


@contextmanager
def _blaming(statement: Statement) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{statement}: {error}") from None


def check_bindings() -> None:
    """Find the undefined macros and unknown references that gin would meet only during training."""
    for key in statements.bound():
        for statement in statements_of(key)[-1:]:
            with _blaming(statement):
                resolved(statement.value)


def _check_scopes(scopes: Sequence[str], given: dict[str, dict[str, list[Statement]]]) -> None:
    for scope, parameters in given.items():
        first = next(iter(parameters.values()))[-1]
        if not scope:
            raise ValueError(f"{first}: it needs a scope, as in model/hyperparameter.{first.key[2]}")
        if "class_to_tune" not in parameters:
            raise ValueError(f"{first}: the scope {scope!r} has no class_to_tune; the scopes are {list(scopes)}")
    for scope in scopes:
        if scope not in given:
            said = statements_of(("", TUNER, "scopes"))
            place = said[-1] if said else "tune_hyperparameters.scopes"
            raise ValueError(f"{place}: no binding is in the scope {scope!r}; there are some in {list(given)}")
    for scope in given.keys() - set(scopes):
        logger.warning("the scope %r is not in tune_hyperparameters.scopes, so its bindings are not used", scope)


def search_space(scopes: Sequence[str] | None = None) -> Space:
    """Read the given scopes, or all. Any mistake in the bindings raises ``ValueError`` with its place."""
    statements.settle()
    check_bindings()
    given: dict[str, dict[str, list[Statement]]] = {}
    for key in statements.bound():
        if key[1] == HYPERPARAMETER:
            given.setdefault(key[0], {})[key[2]] = statements_of(key)
    scopes = list(dict.fromkeys(given if scopes is None else [scopes] if isinstance(scopes, str) else scopes))
    _check_scopes(scopes, given)
    space = Space()
    for scope in scopes:
        naming = given[scope].pop("class_to_tune")[-1]
        if not statements.is_reference(target := resolved(naming.value)):
            raise ValueError(f"{naming}: it must be a reference, such as @Net")
        for said in given[scope].values():
            space.add(said, target)
    return space
