"""Who may call the service, and with what. Without a token, only this machine may, and no page of another site."""

import hmac
import ipaddress
import sys
import traceback
from collections.abc import Collection
from urllib.parse import urlsplit

from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from alma_lightning.serving.requests import MOST_BYTES

_TOO_LARGE = f"A body may have up to {MOST_BYTES // 2**20} MiB. Send smaller photos, or fewer cases at a time."
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "img-src data: blob:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cache-Control": "no-store",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


def is_loopback(host: str) -> bool:
    try:
        return host.lower() == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def refusal(status: int, sentence: str) -> Response:
    return JSONResponse({"detail": sentence}, status, {"WWW-Authenticate": "Bearer"} if status == 401 else None)


class Guard:
    def __init__(self, app: ASGIApp, token: str | None, public: Collection[str]) -> None:
        self._app, self._token, self._public = app, token, public

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started, size = False, 0

        async def receive_within_the_limit() -> Message:
            nonlocal size
            size += len((message := await receive()).get("body", b""))
            if size > MOST_BYTES:
                raise HTTPException(413, _TOO_LARGE)
            return message

        async def send_with_headers(message: Message) -> None:
            nonlocal started
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
                started = True
            await send(message)

        try:
            answering = self._objection(scope) or _objection_to_the_body(scope) or self._app
            await answering(scope, receive_within_the_limit, send_with_headers)
        except Exception as error:  # its message may quote a patient's values, so only its place is shown
            print("".join(traceback.format_tb(error.__traceback__)) + type(error).__name__, file=sys.stderr)
            if not started:
                await refusal(500, "ALMA has a fault here. Its console shows where.")(scope, receive, send_with_headers)

    def _objection(self, scope: Scope) -> Response | None:
        headers, is_public = Headers(scope=scope), scope["path"] in self._public
        if self._token:
            scheme, _, token = headers.get("authorization", "").partition(" ")
            is_right = scheme.lower() == "bearer" and hmac.compare_digest(token.encode("latin-1"), self._token.encode())
            return None if is_right or is_public else refusal(401, "Send the token, as Authorization: Bearer TOKEN.")
        host = headers.get("host", "")
        if not is_loopback(_name_in(host)):  # another site's name can be made to point here
            return refusal(403, "Call this service as localhost, or start it without --no_token.")
        is_foreign = headers.get("sec-fetch-site", "none") not in ("none", "same-origin") and not is_public
        if is_foreign or headers.get("origin", f"http://{host}") != f"http://{host}":
            return refusal(403, "A page of another site may not call this service.")
        return None


def _objection_to_the_body(scope: Scope) -> Response | None:
    headers = Headers(scope=scope)
    is_json = headers.get("content-type", "").partition(";")[0].strip().lower() == "application/json"
    if scope["method"] == "POST" and not is_json:
        return refusal(415, "Send JSON, with the header Content-Type: application/json.")
    return refusal(413, _TOO_LARGE) if int(headers.get("content-length", 0)) > MOST_BYTES else None


def _name_in(host: str) -> str:
    try:
        return urlsplit(f"//{host}").hostname or ""
    except ValueError:
        return ""
