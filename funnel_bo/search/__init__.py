"""The morphology-guided cluster search."""

from typing import TYPE_CHECKING

from funnel_bo._support.lazy import lazy_exports

if TYPE_CHECKING:
    from funnel_bo.search.driver import find_minimum
    from funnel_bo.search.result import (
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
__getattr__ = lazy_exports(__name__, {**dict.fromkeys(__all__, "result"), "find_minimum": "driver"})
