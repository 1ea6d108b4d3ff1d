"""The service over HTTP. A route's docstring is its page at /docs."""

import asyncio
import hashlib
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

from alma_lightning.errors import InputError
from alma_lightning.files.cells import as_text
from alma_lightning.files.log import ListName
from alma_lightning.files.sheets import delimited_text
from alma_lightning.report.templates import prose
from alma_lightning.serving import bench, requests
from alma_lightning.serving.description import describe, example_case
from alma_lightning.serving.guard import Guard, refusal
from alma_lightning.serving.reloading import Checkpoint
from alma_lightning.serving.requests import MOST_BYTES, MOST_CASES, Refusal, Save, by_id, checked_id
from alma_lightning.serving.service import Service

_PAGE = {"/": "page.html"} | {f"/{name}": name for name in ("page.css", "page.js", "parts.js", "case.js", "forms.js")}
_MEDIA = {"html": "text/html", "css": "text/css", "js": "text/javascript"}
_PUBLIC = (*_PAGE, "/docs", "/openapi.json", "/health")  # they tell nothing of a case
_ABOUT = (
    f"Bodies are JSON of up to {MOST_BYTES // 2**20} MiB and {MOST_CASES:,} cases. A refusal has a status of 4xx, "
    'or 503 when the log cannot be written, and one sentence under "detail". Send the token as '
    "Authorization: Bearer TOKEN."
)
_LAST_NUMBER = 2**63 - 1


def application(service: Service, token: str | None, checkpoint: Checkpoint | None = None) -> Guard:
    refused: Any = {"4XX": {"model": Refusal, "description": "Refused"}}
    about: Any = {"title": "ALMA", "version": version("alma-lightning"), "description": _ABOUT}
    about["dependencies"] = [Depends(lambda: checkpoint.follow(service))] if checkpoint else []
    app = FastAPI(**about, docs_url=None, redoc_url=None, responses=refused)
    _add_routes(app, service)
    _add_pages(app, service)
    for kind in (InputError, HTTPException, RequestValidationError, sqlite3.OperationalError, OSError):
        app.add_exception_handler(kind, _refuse)
    return Guard(app, token, _PUBLIC)


async def _content(request: Request) -> bytes:
    return await request.body()


def _add_routes(app: FastAPI, service: Service) -> None:
    description, id_column = describe(service), service.columns.id
    cases_body = requests.cases_body(service.columns, example_case(description))
    outcomes_body = requests.outcomes_body(service.columns, service.model.classes[0])

    @app.post("/decide")
    def decide(
        body: cases_body,  # type: ignore[valid-type]
        content: Annotated[bytes, Depends(_content)],
        force: Annotated[bool, Query(description="Take the cells even if they repeat an earlier post.")] = False,
    ) -> Response:
        """Add results to cases, and decide on each as it then stands. What is left out stays, and null withdraws.

        The reply is {"decisions": [...]}, with the columns of `alma predict`. A photo is sent in base64, and an array
        as a list. A cell that cannot be read changes nothing, and neither does a repeat of an earlier post. The reply
        then lists such cells under "ignored".
        """
        stamp, cases = hashlib.blake2b(content, digest_size=8).hexdigest(), vars(body)["cases"]
        ids = [as_text(cells.pop(id_column, None)) or f"{stamp}-{number}" for number, cells in enumerate(cases, 1)]
        decisions, ignored = service.post(by_id(zip(map(checked_id, ids), cases, strict=True)), force)
        return JSONResponse({"decisions": decisions} | ({"ignored": ignored} if ignored else {}))

    @app.post("/outcomes")
    def outcomes(body: outcomes_body) -> dict[str, int]:  # type: ignore[valid-type]
        """Add the true classes of cases in the log. A later one replaces an earlier one, and null takes it back."""
        listed = vars(body)["outcomes"]
        given = by_id((outcome.id, outcome.label) for outcome in listed)
        service.add_outcomes(given, new_classes=[outcome.label for outcome in listed if outcome.is_new_class])
        return {"added": len(given)}

    @app.get("/model")
    def model() -> Response:
        """The modalities with their columns and prices, the classes, the guarantee and the "model" fingerprint."""
        return JSONResponse(describe(service))

    @app.get("/monitor")
    async def monitor(
        quick: Annotated[bool, Query(description="Of a large log, give the last check.")] = False,
    ) -> Response:
        """Check the guarantee on the cases that this model has decided. "status" is holds, alarm or unknown."""
        last = quick and service.monitor.last_of_a_large_log()
        return JSONResponse(last or await asyncio.shield(asyncio.wrap_future(service.monitor.check())))

    @app.get("/log")
    def log(decisions: Annotated[bool, Query(description="List every decision instead.")] = False) -> Response:
        """The cases as CSV, to fit or test on: each one's cells, and its outcome as the label."""
        text = delimited_text(service.export(decisions), ",")
        attachment = {"Content-Disposition": "attachment; filename=log.csv"}
        return StreamingResponse(chain([next(text)], text), headers=attachment, media_type="text/csv")

    @app.get("/health")
    async def health() -> dict[str, str]:
        """Is the service up? It needs no token."""
        return {"status": "ok"}


def _add_pages(app: FastAPI, service: Service) -> None:
    """The routes under /bench serve the page alone, and may change."""
    for path, name in _PAGE.items():
        app.add_route(path, partial(_file, _read(name), _MEDIA[name.partition(".")[2]]), include_in_schema=False)
    get, post = (partial(method, include_in_schema=False) for method in (app.get, app.post))

    @get("/docs")
    def docs() -> Response:
        page = Template(_read("docs.html"), autoescape=True)
        return HTMLResponse(
            page.render(api=app.openapi(), prose=prose, as_json=partial(json.dumps, ensure_ascii=False))
        )

    @get("/bench/cases")
    def listed(
        which: ListName, search: str = "", before: Annotated[int, Query(ge=0, le=_LAST_NUMBER)] = _LAST_NUMBER
    ) -> Response:
        return JSONResponse(bench.listed(service, which, search, before))

    @get("/bench/alarm")
    def alarm() -> Response:
        return JSONResponse({"alarm": service.alarm()})

    @get("/bench/photo")
    def photo(cell: str) -> Response:
        return Response(bench.photo(service, cell), media_type="image/jpeg")

    @get("/bench/case")
    def open_case(id: str) -> Response:
        return JSONResponse(bench.open_case(service, checked_id(id)))

    @post("/bench/case")
    def save(body: Save) -> Response:
        return JSONResponse(bench.save(service, body))


def _read(name: str) -> str:
    return files(__package__).joinpath("page", name).read_text("utf-8")


async def _file(content: str, kind: str, request: Request) -> Response:
    return Response(content, media_type=kind)


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, bench.Refused):
        return JSONResponse({"detail": str(error), **error.more}, error.status)
    if isinstance(error, RequestValidationError):
        return refusal(400, requests.sentence(error.errors()))
    if isinstance(error, HTTPException):
        unread = "The body must be whole JSON in UTF-8, of a usual depth and with usual numbers."
        sentences = {400: unread} | dict.fromkeys((404, 405), "There is no such route. /docs lists them.")
        return refusal(error.status_code, sentences.get(error.status_code, error.detail))
    if isinstance(error, InputError) and not isinstance(error.__cause__, sqlite3.Error | OSError):
        return refusal(400, " ".join(str(error).split()))
    return refusal(503, "The log cannot be written, so nothing was done. Free some space on its disk, and try again.")
