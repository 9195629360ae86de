"""The parts of the cluster search. Users import `find_minimum` and its results from here; `runs` holds them."""

from typing import TYPE_CHECKING

from funnel_bo._support.lazy import lazy_exports

if TYPE_CHECKING:
    from funnel_bo.runs.driver import find_minimum
    from funnel_bo.runs.result import (
        Isomer,
        Progress,
        RunNotSaved,
        SearchFailed,
        SearchInterrupted,
        SearchResult,
    )

__all__ = [
    "Isomer",
    "Progress",
    "RunNotSaved",
    "SearchFailed",
    "SearchInterrupted",
    "SearchResult",
    "find_minimum",
]
__getattr__ = lazy_exports("funnel_bo.runs", {**dict.fromkeys(__all__, "result"), "find_minimum": "driver"})
