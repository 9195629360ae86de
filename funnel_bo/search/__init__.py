"""The parts of the cluster search. Users import `find_minimum` and its results from here; `runs` holds them."""

from typing import TYPE_CHECKING

from funnel_bo._support.lazy import lazy_exports

if TYPE_CHECKING:
    from funnel_bo.runs.driver import find_minimum
    from funnel_bo.runs.refining.driver import refine
    from funnel_bo.runs.result import (
        Isomer,
        Progress,
        RunNotSaved,
        SearchFailed,
        SearchInterrupted,
        SearchResult,
    )
    from funnel_bo.runs.scan.driver import scan
    from funnel_bo.runs.scan.result import ScanPoint, ScanProgress, ScanResult

__all__ = [
    "Isomer",
    "Progress",
    "RunNotSaved",
    "ScanPoint",
    "ScanProgress",
    "ScanResult",
    "SearchFailed",
    "SearchInterrupted",
    "SearchResult",
    "find_minimum",
    "refine",
    "scan",
]
__getattr__ = lazy_exports(
    "funnel_bo.runs",
    {
        **dict.fromkeys(__all__, "result"),
        "find_minimum": "driver",
        **dict.fromkeys(["ScanPoint", "ScanProgress", "ScanResult"], "scan.result"),
        "refine": "refining.driver",
        "scan": "scan.driver",
    },
)
