"""Who may reach the server, how much they may send, and what an error may reveal."""

import ipaddress
import logging
import secrets
import traceback
from urllib.parse import urlsplit

from fastapi import HTTPException, Request, Response
from fastapi.responses import JSONResponse, RedirectResponse
from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

MAX_BODY_BYTES = 32_000_000
TOO_LARGE = f"The body is larger than the limit of {MAX_BODY_BYTES // 1_000_000} MB."
COOKIE = "gloc_token"
#: Answers hold patient data, so no cache keeps them and no other site may frame them.
HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "frame-ancestors 'none'",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}
logger = logging.getLogger(__name__)


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


class Guard:
    """Middleware around the whole application.

    Without a token, a request must name a loopback host, which defeats DNS rebinding. With one, it must carry the
    token. Either way, a browser may not send it from another site's page.
    """

    def __init__(self, app: ASGIApp, token: str | None):
        self.app, self.token = app, token

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        received = 0

        async def receive_within_limit() -> Message:
            nonlocal received
            message = await receive()
            if (received := received + len(message.get("body", b""))) > MAX_BODY_BYTES:
                raise HTTPException(413, TOO_LARGE)
            return message

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(HEADERS)
            await send(message)

        try:
            await (self._refusal(Request(scope)) or self.app)(scope, receive_within_limit, send_with_headers)
        except Exception as error:
            # An error's text may quote the record, so only its type and place are logged.
            logger.error("%s in\n%s", type(error).__name__, "".join(traceback.format_tb(error.__traceback__)))
            await _error(500, "The server failed. Its log says where.")(scope, receive, send_with_headers)

    def _refusal(self, request: Request) -> Response | None:
        host, origin = request.headers.get("host", ""), request.headers.get("origin")
        try:
            name = urlsplit(f"//{host}").hostname
        except ValueError:
            return _error(400, "The Host header is no host name.")
        if self.token is None and not is_loopback(name):
            return _error(403, "This server answers only to localhost. Another host name needs a token.")
        is_foreign = request.headers.get("sec-fetch-site") in ("cross-site", "same-site")
        if (origin and origin.partition("://")[2] != host) or (
            is_foreign and request.headers.get("sec-fetch-dest") != "document"
        ):
            return _error(403, "Requests from another origin are refused.")
        if self.token is not None:
            if request.method == "GET" and self._is_token(request.query_params.get("token")):
                # The browser keeps the token as a cookie, and its address bar loses it.
                response = RedirectResponse("/", 303)
                response.set_cookie(COOKIE, self.token, httponly=True, samesite="strict")
                return response
            bearer = request.headers.get("authorization", "").partition(" ")[2]
            if not (self._is_token(bearer) or self._is_token(request.cookies.get(COOKIE))):
                return _error(401, "Send the token as `Authorization: Bearer TOKEN`, or open /?token=TOKEN.")
        length = request.headers.get("content-length", "")
        return _error(413, TOO_LARGE) if length.isdecimal() and int(length) > MAX_BODY_BYTES else None

    def _is_token(self, given: str | None) -> bool:
        return secrets.compare_digest((given or "").encode(), str(self.token).encode())


def _error(status: int, detail: str) -> Response:
    return JSONResponse({"detail": detail}, status, {"WWW-Authenticate": "Bearer"} if status == 401 else None)
