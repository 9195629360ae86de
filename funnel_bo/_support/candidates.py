"""Tables of ``(source id, descriptor)`` pairs, as far as they can be read without torch."""

from collections.abc import Hashable, Iterable
from typing import Any

Candidates = Iterable[tuple[Hashable, Any]]


def split_candidates(candidates: Candidates) -> tuple[list[Any], list[Any]]:
    """The sources and the descriptors."""
    try:
        pairs = candidates if isinstance(candidates, list) else list(candidates)
        return [source for source, _ in pairs], [descriptor for _, descriptor in pairs]
    except (TypeError, ValueError) as error:
        raise TypeError(f"candidates must be (source id, descriptor) pairs ({error})") from error
