"""Access control: a request needs a loopback host, the same origin and the token."""

import re
import secrets

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

# Any port is allowed, since an SSH tunnel may use another. Other host names would allow DNS rebinding.
LOOPBACK_HOST_PATTERN = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d+)?")
MAX_BODY_BYTES = 10_000_000
SECURITY_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'; base-uri 'none'",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cache-Control": "no-store",
}


class TokenAuthMiddleware:
    """Accepts requests whose path starts with `token`. A cookie would also be sent to other local servers."""

    def __init__(self, app: ASGIApp, *, token: str) -> None:
        self.app, self.token = app, token

    def _make_error_response(self, scope: Scope) -> PlainTextResponse | None:
        headers = Headers(scope=scope)
        host, content_length = headers.get("host", ""), headers.get("content-length", "")
        if not LOOPBACK_HOST_PATTERN.fullmatch(host) or headers.get("origin", f"http://{host}") != f"http://{host}":
            return PlainTextResponse("The viewer answers only its own pages, on this computer.", 403)
        provided_token = scope["path"].removeprefix("/").partition("/")[0]
        if not secrets.compare_digest(provided_token.encode(), self.token.encode()):
            return PlainTextResponse("Open the whole address that `countihc view` printed.", 403)
        if scope["method"] == "POST" and not (content_length.isdecimal() and int(content_length) <= MAX_BODY_BYTES):
            return PlainTextResponse(f"A request must state its length, of at most {MAX_BODY_BYTES:,} bytes.", 413)
        return None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(SECURITY_HEADERS)
            await send(message)

        handler = self._make_error_response(scope) or self.app
        await handler(scope, receive, send_with_headers)
