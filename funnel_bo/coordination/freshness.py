"""Which rows of a table are under way or already seen, kept up to date at the cost of what has changed."""

from collections.abc import Mapping

import numpy as np

from funnel_bo.acquisition.thompson import Thompson
from funnel_bo.coordination.archive import Archive
from funnel_bo.coordination.records import Ticket


class Freshness:
    """Counts are by distinct row. One more entry, at index -1, takes whatever is outside the table."""

    def __init__(self, sampler: Thompson, pending: Mapping[int, Ticket]) -> None:
        self._index = sampler.index
        self._seen = np.zeros(len(self._index.firsts) + 1, bool)
        self._n_landings = 0
        self._rows: dict[int, int] = {}  # of the pending tickets
        if pending:
            rows = sampler.locate(np.array([ticket.descriptor for ticket in pending.values()]))
            self._rows = dict(zip(pending, rows.tolist(), strict=True))
        self._under_way = np.zeros(len(self._seen), np.int64)
        np.add.at(self._under_way, list(self._rows.values()), 1)

    def opened(self, ticket: int, table_row: int) -> None:
        self._rows[ticket] = row = self._index.rows[table_row]
        self._under_way[row] += 1

    def closed(self, ticket: int) -> None:
        self._under_way[self._rows.pop(ticket)] -= 1

    def used(self, archive: Archive | None) -> np.ndarray:
        """Without an archive, only pending work counts."""
        if archive is None:
            return self._under_way > 0
        if new := archive.keys[self._n_landings :]:
            self._seen[self._index.find(np.array(new))] = True
            self._n_landings += len(new)
        return self._seen | (self._under_way > 0)
