"""The HTTP interface of a served model: its routes, its limits and its statuses. It knows no Ray."""

import asyncio
import json
import os
import secrets
import time
from collections.abc import Awaitable, Callable
from typing import Annotated, NamedTuple

from fastapi import Depends, FastAPI, HTTPException, Request, Response
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Counter, Gauge, Histogram, generate_latest

from raytrain.data.inputs import Line
from raytrain.inference.batching import Batcher
from raytrain.inference.predictor import Trained
from raytrain.inference.replica import Answers, Failure, batches_at_a_time
from raytrain.inference.requests import read_body, read_lines
from raytrain.results import OutputRows

TOKEN_VARIABLE = "RAYTRAIN_SERVE_TOKEN"
MOST_ROWS = 256
"""In one request."""
_CLIENT_HAS_GONE = 499
_ITEM = {"oneOf": [{"type": "object", "additionalProperties": True}, {"type": "string"}]}


class Limits(NamedTuple):
    max_bytes: int = 2**20
    max_queue: int = 1024


class Backend(NamedTuple):
    """The replicas behind one set of routes."""

    predict: Callable[[list[Line]], Awaitable[Answers]]
    replicas: int
    running: Callable[[], int]
    """It may block."""
    say: Callable[[str], None]


def unavailable(cause: str) -> HTTPException:
    return HTTPException(503, cause, {"Retry-After": "1"})


def build_app(trained: Trained, backend: Backend, limits: Limits, *, with_metrics: bool) -> FastAPI:
    app = FastAPI(title=f"raytrain: {trained.task.job.task}", version="1", redoc_url=None)
    guards = [Depends(_asking_for(token))] if (token := os.environ.get(TOKEN_VARIABLE)) else []
    in_batches = Batcher(backend.predict, backend.replicas * batches_at_a_time(trained), apart=trained.generates)
    metrics, most_rows, queued = _Metrics(lambda: queued, backend.running), min(MOST_ROWS, limits.max_queue), 0
    schema = {"oneOf": [*_ITEM["oneOf"], {"type": "array", "items": _ITEM, "maxItems": most_rows}]}
    content = {"application/json": {"schema": schema, "example": trained.task.record_of("Your text.")}}

    async def answer(request: Request) -> Response:
        nonlocal queued
        if request.query_params:
            raise HTTPException(400, "/predict takes no query parameters")
        lines, is_list = read_lines(await read_body(request, limits.max_bytes), most_rows, generates=trained.generates)
        if queued + len(lines) > limits.max_queue:
            raise unavailable(f"the queue of {limits.max_queue:,} rows is full; try again")
        queued += len(lines)
        try:
            rows = _checked(await _while_connected(request, in_batches(lines)), backend.say)
        finally:
            queued -= len(lines)
        metrics.rows.inc(len(rows))
        return Response(json.dumps(rows if is_list else rows[0], ensure_ascii=False), media_type="application/json")

    @app.post(
        "/predict",
        dependencies=guards,
        openapi_extra={"requestBody": {"required": True, "content": content}},
        responses={
            200: {"description": "The row with its `prediction`, or a list of such rows."},
            400: {"description": "The body is not JSON."},
            413: {"description": f"More than {limits.max_bytes:,} bytes, or {most_rows:,} rows."},
            422: {"description": "The model cannot take a row; `detail` says which and why."},
            503: {"description": f"More than {limits.max_queue:,} rows would wait, or no replica answers."},
        },
    )
    async def predict(request: Request) -> Response:
        """Predict a row, a text, or a list of them."""
        began, status = time.perf_counter(), 500
        try:
            response = await answer(request)
            status = response.status_code
            return response
        except HTTPException as error:
            status = error.status_code
            raise
        finally:
            metrics.seconds.labels(status).observe(time.perf_counter() - began)

    @app.get("/health", responses={503: {"description": "No replica is running."}})
    def health() -> dict[str, int]:
        """How many replicas are running, and how many rows wait for them."""
        if not (running := backend.running()):
            raise unavailable("no replica is running")
        return {"replicas": running, "queued_rows": queued}

    if with_metrics:
        app.add_api_route("/metrics", metrics.page, dependencies=guards, summary="Metrics for Prometheus")
    return app


class _Metrics:
    def __init__(self, queued: Callable[[], int], running: Callable[[], int]) -> None:
        self._registry = own = CollectorRegistry()
        self.seconds = Histogram("raytrain_request_seconds", "The time to answer /predict.", ["status"], registry=own)
        self.rows = Counter("raytrain_rows", "The rows that were answered.", registry=own)
        Gauge("raytrain_queued_rows", "The rows that wait for their answer.", registry=own).set_function(queued)
        Gauge("raytrain_replicas", "The replicas that are running.", registry=own).set_function(running)

    def page(self) -> Response:
        return Response(generate_latest(self._registry), media_type=CONTENT_TYPE_LATEST)


def _asking_for(token: str) -> Callable[..., Awaitable[None]]:
    async def check(
        given: Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))],
    ) -> None:
        if not (given and secrets.compare_digest(given.credentials.encode(), token.encode())):
            raise HTTPException(401, "send the header 'Authorization: Bearer TOKEN'", {"WWW-Authenticate": "Bearer"})

    return check


async def _while_connected(request: Request, work: Awaitable[Answers]) -> Answers:
    """Once the body has been read, the only message that can come is that the client has gone."""
    answers, gone = asyncio.ensure_future(work), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([answers, gone], return_when=asyncio.FIRST_COMPLETED)
        if not answers.done():
            raise HTTPException(_CLIENT_HAS_GONE, "the client has gone")
        return answers.result()
    finally:
        answers.cancel()
        gone.cancel()


def _checked(answers: Answers, say: Callable[[str], None]) -> OutputRows:
    rows = []
    for answer in answers:
        if isinstance(answer, Failure):
            say(f"Warning: the model failed on a row:\n{answer.trace}")
            raise HTTPException(500, answer.cause)
        rows.append(answer)
    if errors := [str(row["error"]) for row in rows if "error" in row]:
        raise HTTPException(422, "\n".join(errors))
    return rows
