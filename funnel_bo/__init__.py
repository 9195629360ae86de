"""A Gaussian process over morphologies that tells structure searches where to go next."""

from typing import TYPE_CHECKING

from funnel_bo.lazy import lazy_exports

if TYPE_CHECKING:
    from funnel_bo.archive import Landing
    from funnel_bo.coordinator import Coordinator, Ticket
    from funnel_bo.gp.compression import FunnelCompression
    from funnel_bo.model import FunnelModel
    from funnel_bo.model_batch import FunnelModelBatch

__version__ = "0.1.0"
__all__ = ["Coordinator", "FunnelCompression", "FunnelModel", "FunnelModelBatch", "Landing", "Ticket"]
__getattr__ = lazy_exports(
    __name__,
    {
        "Coordinator": "coordinator",
        "FunnelCompression": "gp.compression",
        "FunnelModel": "model",
        "FunnelModelBatch": "model_batch",
        "Landing": "archive",
        "Ticket": "coordinator",
    },
)
