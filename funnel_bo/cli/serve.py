"""funnel-bo serve"""

import gc
import ipaddress
import os
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from funnel_bo.cli.output import say


def serve(
    folder: Annotated[Path, Argument(help="Keeps the coordinator and server.json. An earlier one is resumed.")],
    port: Annotated[int, Option(help="0 takes any free port.")] = 0,
    host: Annotated[str, Option(help="The address to listen on. Traffic is not encrypted.")] = "127.0.0.1",
    ticket_lifetime: Annotated[float | None, Option(help="Seconds until a ticket expires. [default: 3600]")] = None,
    metric: Annotated[str | None, Option(help="hellinger or euclidean. [default: hellinger]")] = None,
    length_scale: Annotated[float | None, Option(help="[default: fitted]")] = None,
    noise: Annotated[float | None, Option(help="As a share of the energies' spread. [default: fitted]")] = None,
    energy_cap: Annotated[float | None, Option(help="The GP sees energies up to this far above the best.")] = None,
    max_model_size: Annotated[int | None, Option(help="The most sites in the GP. [default: 512]")] = None,
    seed: Annotated[int | None, Option(help="[default: 0]")] = None,
    device: Annotated[str, Option(help="Where the GP is.")] = "cpu",
) -> None:
    """Run a coordinator that replicas in any language share, over HTTP."""
    from funnel_bo._support import checks

    checks.integer("port", port, 0, 65_535)
    if not (find_spec("fastapi") and find_spec("uvicorn")):
        raise ValueError("serve needs the extra of that name: pip install 'funnel-bo[serve]'")

    import torch

    from funnel_bo.coordination import server
    from funnel_bo.coordination.folder import CoordinatorFolder

    settings = {
        "ticket_lifetime": ticket_lifetime,
        "metric": metric,
        "length_scale": length_scale,
        "noise": noise,
        "energy_cap": energy_cap,
        "max_model_size": max_model_size,
        "seed": seed,
    }
    listener, url = server.listen(host, port)
    umask = os.umask(0o077)  # results are as private as the token that guards them
    try:
        kept = CoordinatorFolder(folder, {name: value for name, value in settings.items() if value is not None}, device)
        if "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(1)  # decisions are small, and idle threads would spin against the replicas
        if not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
            say("other machines can connect, and the token travels unencrypted: use a network that you trust")
        gc.freeze()  # or every full collection walks all of torch, and stalls each waiting replica
        ready = f"serving {len(kept.coordinator):,} morphologies at {url}; the token is in {folder / 'server.json'}"
        server.serve(kept, listener, url, lambda: say(ready))
    finally:
        os.umask(umask)
        listener.close()
