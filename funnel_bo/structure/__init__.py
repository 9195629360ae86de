"""What a structure looks like: neighbours, local environments, and structure files."""

from typing import TYPE_CHECKING

from funnel_bo._support.lazy import lazy_exports

if TYPE_CHECKING:
    from funnel_bo.structure.cna import cna_fractions, cna_labels
    from funnel_bo.structure.files import read_structures
    from funnel_bo.structure.ptm import ptm_fractions, ptm_labels

__all__ = ["cna_fractions", "cna_labels", "ptm_fractions", "ptm_labels", "read_structures"]
__getattr__ = lazy_exports(
    __name__,
    {
        "cna_fractions": "cna",
        "cna_labels": "cna",
        "ptm_fractions": "ptm",
        "ptm_labels": "ptm",
        "read_structures": "files",
    },
)
