"""The searches of a scan: their order, what each leaves for the next, and how they are stored."""

from dataclasses import dataclass
from typing import Any

from funnel_bo._support import storage
from funnel_bo.runs.result import SearchResult
from funnel_bo.runs.scan.series import Series
from funnel_bo.search.protocol import Found
from funnel_bo.system.system import System

FORMAT = storage.Format("scan")
_KEPT = 3  # isomers of each search, from which its neighbours start


@dataclass(frozen=True)
class Visit:
    """One search of one composition. A second look that was not worth a call has no isomers."""

    index: int  # in the series
    isomers: list[Found]
    evaluations: int = 0
    length: float = 0.0  # the neighbour distance

    @staticmethod
    def of(index: int, result: SearchResult, length: float) -> "Visit":
        isomers = [
            Found(each.atoms.positions, each.energy, -each.atoms.get_forces(False), each.converged, each.first_call)
            for each in result.isomers[:_KEPT]
        ]
        return Visit(index, isomers, result.evaluations, length)


def itinerary(series: Series, systems: list[System]) -> list[int]:
    """Outwards from a composition that has every element, so that its model suits all; then all again, backwards.

    The last composition of the first pass has by then been seeded from its only neighbour, and is not repeated.
    """
    middle = len(series) // 2 if series.is_exchange else 0
    first = min(range(len(series)), key=lambda index: (-len(set(systems[index].numbers)), abs(index - middle)))
    outwards = [*range(first, len(series)), *range(first - 1, -1, -1)]
    return outwards + outwards[-2::-1]


def lowest_isomers(visits: list[Visit], index: int) -> list[Found]:
    isomers = (each for visit in visits if visit.index == index for each in visit.isomers)
    return sorted(isomers, key=lambda each: each.energy)[:_KEPT]


def as_tree(settings: dict[str, Any], visits: list[Visit]) -> storage.Tree:
    names = ("positions", "energy", "gradient", "converged", "first_call")
    rows = [
        {
            "index": visit.index,
            "isomers": [{name: getattr(each, name) for name in names} for each in visit.isomers],
            "evaluations": visit.evaluations,
            "length": visit.length,
        }
        for visit in visits
    ]
    return {"settings": settings, "visits": rows}


def visits_in(tree: storage.Tree) -> list[Visit]:
    return [
        Visit(row["index"], [Found(**each) for each in row["isomers"]], row["evaluations"], row["length"])
        for row in tree["visits"]
    ]
