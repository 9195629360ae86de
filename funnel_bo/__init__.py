"""A Gaussian process over morphologies that tells structure searches where to go next."""

from typing import TYPE_CHECKING

from funnel_bo._support.lazy import lazy_exports

if TYPE_CHECKING:
    from funnel_bo.coordination.client import RemoteCoordinator
    from funnel_bo.coordination.coordinator import Coordinator
    from funnel_bo.coordination.records import Landing, Ticket
    from funnel_bo.gp.compression import FunnelCompression
    from funnel_bo.surrogate.batch import FunnelModelBatch
    from funnel_bo.surrogate.model import FunnelModel

__version__ = "0.1.0"
__all__ = [
    "Coordinator",
    "FunnelCompression",
    "FunnelModel",
    "FunnelModelBatch",
    "Landing",
    "RemoteCoordinator",
    "Ticket",
]
__getattr__ = lazy_exports(
    __name__,
    {
        "Coordinator": "coordination.coordinator",
        "FunnelCompression": "gp.compression",
        "FunnelModel": "surrogate.model",
        "FunnelModelBatch": "surrogate.batch",
        "Landing": "coordination.records",
        "RemoteCoordinator": "coordination.client",
        "Ticket": "coordination.records",
    },
)
