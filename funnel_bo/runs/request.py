"""The arguments of a run, checked before anything is paid for."""

from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import dataclass, fields
from typing import Any

from funnel_bo._support import checks, storage
from funnel_bo._support.policies import SEARCH_POLICIES
from funnel_bo.runs.result import Progress
from funnel_bo.search.descriptors import describer
from funnel_bo.search.protocol import Options


@dataclass(frozen=True)
class Limits:
    """These may change when a run is resumed."""

    budget: int | None
    seconds: float | None
    stop_at: float | None
    call_timeout: float | None


@dataclass(frozen=True)
class Request:
    potential: Any
    composition: Any
    support: Any
    molecules: Any
    charge: int | None
    spin: int | None
    start: Any
    options: Options
    limits: Limits
    workers: int | Executor
    out: storage.PathLike | None
    resume: bool
    progress: Callable[[Progress], None] | None
    learn: bool | None
    model: Any
    device: Any

    @staticmethod
    def of(given: dict[str, Any]) -> "Request":
        """From all the arguments of `find_minimum`, by name."""
        options = Options(
            seed=checks.integer("seed", given["seed"]),
            policy=checks.one_of("policy", given["policy"], SEARCH_POLICIES),
            q=None if given["q"] is None else checks.integer("q", given["q"], 1, 1_000),
            descriptor=given["descriptor"],
            length_scale=checks.optional(checks.positive, "length_scale", given["length_scale"]),
            energy_scale=checks.optional(checks.positive, "energy_scale", given["energy_scale"]),
            window=checks.optional(checks.positive, "window", given["window"]),
            max_isomers=checks.integer("max_isomers", given["max_isomers"], 1, 1_000),
        )
        describer(options.descriptor, 1.0)
        limits = Limits(
            budget=None if given["budget"] is None else checks.integer("budget", given["budget"], 1),
            seconds=checks.optional(checks.positive, "seconds", given["seconds"]),
            stop_at=checks.optional(checks.finite, "stop_at", given["stop_at"]),
            call_timeout=checks.optional(checks.positive, "call_timeout", given["call_timeout"]),
        )
        if not isinstance(given["learn"], (bool, type(None))):
            raise TypeError(f"learn must be True, False or None, got {given['learn']!r}")
        workers = given["workers"]
        if not isinstance(workers, Executor):
            workers = checks.integer("workers", workers, 1, 1_024)
        if given["resume"] and given["out"] is None:
            raise ValueError("resume needs out, the folder of the run")
        checked: dict[str, Any] = given | {"options": options, "limits": limits, "workers": workers}
        return Request(**{field.name: checked[field.name] for field in fields(Request)})
