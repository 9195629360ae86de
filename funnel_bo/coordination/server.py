"""HTTP and JSON in front of a `CoordinatorFolder`. Routes run one at a time, on the event loop."""

import json
import secrets
import socket
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from funnel_bo import __version__
from funnel_bo.coordination import schema
from funnel_bo.coordination.folder import CoordinatorFolder, UnknownTable
from funnel_bo.coordination.gate import Gate
from funnel_bo.coordination.records import Landing, Ticket

_STATUS_OF = {UnknownTable: 404, ValueError: 422, TypeError: 422, OSError: 503}


def _answer(status: int = 200, **fields: Any) -> Response:
    return Response(json.dumps(fields), status, media_type="application/json")


def _landing(landing: Landing | None) -> dict[str, Any] | None:
    return None if landing is None else {**vars(landing), "descriptor": landing.descriptor.tolist()}


def _tickets(tickets: list[Ticket]) -> Response:
    return _answer(tickets=[vars(ticket) for ticket in tickets])


def _ticket_id(ticket: int | schema.Ticket | None) -> Any:
    return ticket.id if isinstance(ticket, schema.Ticket) else ticket


async def _refusal(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return _answer(error.status_code, error=f"{error.detail}; /openapi.json lists the routes and their bodies")
    if isinstance(error, RequestValidationError):
        faults = (f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}" for fault in error.errors()[:3])
        return _answer(422, error="; ".join(faults))
    return _answer(next(status for kind, status in _STATUS_OF.items() if isinstance(error, kind)), error=str(error))


def application(folder: CoordinatorFolder, on_start: Callable[[], None]) -> FastAPI:
    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        on_start()
        yield
        folder.close()

    app = FastAPI(
        title="funnel-bo serve",
        version=__version__,
        description="Every request needs the header `Authorization: Bearer TOKEN`.",
        docs_url=None,  # these pages would load scripts from elsewhere
        redoc_url=None,
        responses={status: {"model": schema.Refusal} for status in (401, 404, 413, 422, 503)},
        exception_handlers=dict.fromkeys([*_STATUS_OF, HTTPException, RequestValidationError], _refusal),
        lifespan=lifespan,
    )
    coordinator = folder.coordinator

    @app.post("/ask", response_model=schema.Tickets)
    async def ask(body: schema.Ask) -> Response:
        """Tickets for rows of a table, steered clear of pending work."""
        options = dict(vars(body))
        candidates = options.pop("candidates")
        name = options.pop("table")
        if (candidates is None) == (name is None):
            raise ValueError("give either candidates or the name of a table")
        return _tickets(folder.ask(candidates if name is None else folder.table(name), **options))

    @app.post("/tell", response_model=schema.Told)
    async def tell(body: schema.Tell) -> Response:
        """Record a landing and close its ticket. A repeat under the same ticket or key counts once."""
        return _answer(changed=folder.tell(**{**vars(body), "ticket": _ticket_id(body.ticket)}))

    @app.post("/cancel", response_model=schema.Cancelled)
    async def cancel(body: schema.Cancel) -> Response:
        """Withdraw a ticket."""
        return _answer(cancelled=folder.cancel(_ticket_id(body.ticket)))

    @app.put("/tables/{name}", response_model=schema.Stored)
    async def put_table(name: str, body: schema.Table) -> Response:
        """Keep a table under a name, in place of any that has it."""
        return _answer(rows=folder.put_table(name, body.candidates))

    @app.delete("/tables/{name}", response_model=schema.Stored)
    async def delete_table(name: str) -> Response:
        """Forget a table."""
        folder.delete_table(name)
        return _answer(rows=0)

    @app.post("/predict", response_model=schema.Prediction)
    async def predict(body: schema.Predict) -> Response:
        """The GP's mean and standard deviation, in the units that were told."""
        mean, std = coordinator.predict(body.descriptors, body.estimates)
        return _answer(mean=mean.tolist(), std=std.tolist())

    @app.get("/status", response_model=schema.Status)
    async def status() -> Response:
        """Counts, and the lowest landing."""
        counts = {"morphologies": len(coordinator), "pending": len(coordinator.pending), "dropped": coordinator.dropped}
        return _answer(**counts, version=coordinator.version, best=_landing(coordinator.best))

    @app.get("/pending", response_model=schema.Tickets)
    async def pending() -> Response:
        """The open tickets."""
        return _tickets(coordinator.pending)

    @app.get("/landings", response_model=schema.Landings)
    async def landings() -> Response:
        """The lowest landing at each morphology."""
        return _answer(landings=[_landing(landing) for landing in coordinator.landings])

    return app


def listen(host: str, port: int) -> tuple[socket.socket, str]:
    """A listening socket, and the URL that reaches it."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=4096)
    except OSError as error:
        raise ValueError(f"cannot listen on {host}, port {port}: {error.strerror}") from error
    # An answer's head and body are two writes, and the second must not wait for an acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    address, port = listener.getsockname()[:2]
    name = socket.gethostname() if address in ("0.0.0.0", "::") else f"[{address}]" if ":" in address else address
    return listener, f"http://{name}:{port}"


def serve(folder: CoordinatorFolder, listener: socket.socket, url: str, on_ready: Callable[[], None]) -> None:
    """Answer until SIGINT or SIGTERM, and then close the folder. The token is new, and only in server.json."""
    token = secrets.token_urlsafe(32)

    def on_start() -> None:
        folder.publish(url, token)
        on_ready()

    app = Gate(application(folder, on_start), token)
    options: dict[str, Any] = {"access_log": False, "log_level": "error", "proxy_headers": False, "ws": "none"}
    uvicorn.Server(uvicorn.Config(app, lifespan="on", timeout_graceful_shutdown=5, **options)).run([listener])
