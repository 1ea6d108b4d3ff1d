"""The service over HTTP. A route's docstring is its page at /docs."""

import json
import sqlite3
from functools import partial
from importlib.metadata import version
from importlib.resources import files
from itertools import chain
from typing import Annotated, Any

from fastapi import Depends, FastAPI, Query, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, JSONResponse, Response, StreamingResponse
from jinja2 import Template
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from alma_lightning.errors import InputError
from alma_lightning.files.sheets import delimited_text
from alma_lightning.serving import bench
from alma_lightning.serving.guard import Guard, refusal
from alma_lightning.serving.requests import MOST_BYTES, MOST_CASES, cases_in, outcomes_in
from alma_lightning.serving.service import Service

_PAGE = {
    "/": ("page.html", "text/html"),
    "/page.js": ("page.js", "text/javascript"),
    "/page.css": ("page.css", "text/css"),
}
_ABOUT = (
    f"Bodies are JSON of up to {MOST_BYTES // 2**20} MiB and {MOST_CASES:,} cases. A refusal has a status of 4xx, "
    'or 503 when the log cannot be written, and one sentence under "detail". If the service has a token, send it as '
    "Authorization: Bearer TOKEN."
)


async def _body(request: Request) -> bytes:
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise HTTPException(415, "Send JSON, with the header Content-Type: application/json.")
    too_large = HTTPException(413, f"A body may have up to {MOST_BYTES // 2**20} MiB. Send fewer cases at a time.")
    if int(request.headers.get("content-length", 0)) > MOST_BYTES:
        raise too_large
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MOST_BYTES:
            raise too_large
    return bytes(body)


Body = Annotated[bytes, Depends(_body)]


def application(service: Service, token: str | None) -> Guard:
    app = FastAPI(title="ALMA", version=version("alma-lightning"), description=_ABOUT, docs_url=None, redoc_url=None)
    _add_routes(app, service)
    _add_pages(app, service)
    for kind in (
        InputError,
        HTTPException,
        RequestValidationError,
        ClientDisconnect,
        sqlite3.OperationalError,
        OSError,
    ):
        app.add_exception_handler(kind, _refuse)
    return Guard(app, token)


def _add_routes(app: FastAPI, service: Service) -> None:
    @app.post("/decide", openapi_extra=_takes("cases", {"id": "7", "age": 61, "TSH": 0.4, "T3": "failed"}))
    def decide(body: Body) -> Response:
        """Decide on cases, and log that. Send all that a case has so far, each time under the same id.

        The reply is {"decisions": [...]}, with the columns of `alma predict`. A photo is sent in base64, and an array
        as a list. A case with a cell that cannot be read gets "acquire" and a note.
        """
        return JSONResponse({"decisions": service.decide(cases_in(body, service.columns))})

    @app.post("/outcomes", openapi_extra=_takes("outcomes", {"id": "7", "label": "sick"}))
    def outcomes(body: Body) -> dict[str, int]:
        """Add the true classes of cases in the log. A later one replaces an earlier one, and null takes it back."""
        service.add_outcomes(given := outcomes_in(body, service.columns))
        return {"added": len(given)}

    @app.get("/model")
    async def model() -> Response:
        """The modalities with their columns and prices, the classes, the promise, and the fingerprint under "model"."""
        return JSONResponse(service.description)

    @app.get("/monitor")
    def monitor(quick: Annotated[bool, Query(description="Of a large log, give the last check.")] = False) -> Response:
        """Check the promise on the cases that this model has decided. "status" is holds, alarm or unknown."""
        return JSONResponse(service.monitor.state(quick))

    @app.get("/log")
    def log(decisions: Annotated[bool, Query(description="List every decision instead.")] = False) -> Response:
        """The cases as CSV, to fit or test on: each one's latest cells, and its outcome as the label."""
        text = delimited_text(service.export(decisions), ",")
        attachment = {"Content-Disposition": "attachment; filename=log.csv"}
        return StreamingResponse(chain([next(text)], text), headers=attachment, media_type="text/csv")

    @app.get("/health")
    async def health() -> dict[str, str]:
        """Is the service up? It needs no token."""
        return {"status": "ok"}


def _add_pages(app: FastAPI, service: Service) -> None:
    """The routes under /bench serve the page alone, and may change."""
    for path, (name, kind) in _PAGE.items():
        app.add_route(path, partial(_file, _read(name), kind), include_in_schema=False)

    @app.get("/docs", include_in_schema=False)
    def docs() -> Response:
        page = Template(_read("docs.html"), autoescape=True)
        return HTMLResponse(page.render(api=app.openapi(), as_json=json.dumps))

    @app.get("/bench/cases", include_in_schema=False)
    def lists() -> Response:
        return JSONResponse(bench.lists(service))

    @app.post("/bench/case", include_in_schema=False)
    def open_case(body: Body) -> Response:
        return JSONResponse(bench.open_case(service, body))

    @app.post("/bench/results", include_in_schema=False)
    def add_results(body: Body) -> Response:
        return JSONResponse(bench.add_results(service, body))


def _read(name: str) -> str:
    return files(__package__).joinpath(name).read_text("utf-8")


async def _file(content: str, kind: str, request: Request) -> Response:
    return Response(content, media_type=kind)


def _takes(key: str, example: dict[str, Any]) -> dict[str, Any]:
    listed = {"type": "array", "items": {"type": "object"}, "maxItems": MOST_CASES}
    schema = {"type": "object", "properties": {key: listed}, "required": [key]}
    content = {"application/json": {"schema": schema, "example": {key: [example]}}}
    return {"requestBody": {"required": True, "content": content}}


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        is_ours = error.status_code not in (404, 405)
        return refusal(error.status_code, error.detail if is_ours else "There is no such route. /docs lists them.")
    if isinstance(error, InputError) and not isinstance(error.__cause__, sqlite3.Error | OSError):
        return refusal(400, " ".join(str(error).split()))
    if isinstance(error, RequestValidationError | ClientDisconnect):
        return refusal(400, "The request is cut short, or has an option that is not true or false.")
    return refusal(503, "The log cannot be written, so nothing was done. Free some space on its disk, and try again.")
