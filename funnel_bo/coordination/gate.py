"""What stands before the server's routes: the token and the size limit are checked before a body is kept."""

import hmac

from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from funnel_bo.coordination.wire import byte_limit


class Gate:
    def __init__(self, app: ASGIApp, token: str) -> None:
        self._app = app
        self._token = token.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)

        async def refuse(status: int, reason: str, **headers: str) -> None:
            await JSONResponse({"error": reason}, status, headers)(scope, receive, send)

        headers = dict(scope["headers"])
        limit = byte_limit(scope["path"])
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        if not (hmac.compare_digest(token, self._token) and scheme.lower() == b"bearer"):
            reason = "send 'Authorization: Bearer TOKEN', with the token in server.json; it is new after each start"
            return await refuse(401, reason, **{"WWW-Authenticate": "Bearer"})
        too_large = f"the body may have at most {limit:,} bytes"
        if int(headers.get(b"content-length", 0)) > limit:
            return await refuse(413, too_large)
        body = bytearray()
        message = {"more_body": True}
        while message.get("more_body"):
            message = dict(await receive())
            if message["type"] == "http.disconnect":
                return None
            body += message.get("body", b"")  # type: ignore[arg-type]
            if len(body) > limit:  # a chunked body declares no length
                return await refuse(413, too_large)

        async def whole_body() -> Message:
            return {"type": "http.request", "body": bytes(body)}

        # Every body is JSON, though curl calls it a form unless told otherwise.
        headers[b"content-type"] = b"application/json"
        return await self._app({**scope, "headers": list(headers.items())}, whole_body, send)
