"""`raytrain serve`: open the model, take the port, place the replicas, and answer until interrupted."""

import asyncio
import ipaddress
import os
import socket
import traceback
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from pydantic import BaseModel, Field, PositiveInt, ValidationError

from raytrain.cluster.model_pool import place_models
from raytrain.cluster.session import connected
from raytrain.commands.given import as_schema, as_values
from raytrain.commands.predict import open_to_predict
from raytrain.errors import UserError
from raytrain.job.keys import Values, explain
from raytrain.job.section import Text
from raytrain.reporting.terminal import Terminal, open_terminal
from raytrain.storage.paths import reason

try:
    import uvicorn
    from fastapi import Request
    from fastapi.responses import JSONResponse
    from uvicorn.protocols.http.h11_impl import H11Protocol

    from raytrain.cluster.replicas import running_replicas
    from raytrain.inference import requests
    from raytrain.inference.web import TOKEN_VARIABLE, Limits, build_app
except ImportError as error:
    raise UserError(f"serve needs an extra: pip install 'raytrain[serve]' ({error})") from None

if TYPE_CHECKING:
    from raytrain.cluster.serve_app import Application

_MOST_CONNECTIONS = 4096
_SECONDS_TO_FINISH = 30


class Options(NamedTuple):
    host: str
    port: int
    max_bytes: int
    max_queue: int
    schema: object = None
    top_k: int | None = None
    no_auth: bool = False


class _Protocol(H11Protocol):
    """uvicorn would wait for ever for the rest of a request's headers, and such connections would fill its limit."""

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._deadline = self._start_clock()

    def on_response_complete(self) -> None:
        self._deadline.cancel()
        self._deadline = self._start_clock()
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self._deadline.cancel()
        super().connection_lost(exc)

    def _start_clock(self) -> asyncio.TimerHandle:
        def close_if_idle() -> None:
            if self.cycle is None or self.cycle.response_complete:
                self.transport.close()

        return self.loop.call_later(requests.SECONDS_TO_SEND, close_if_idle)


class Server:
    def __init__(self, config: uvicorn.Config, listener: socket.socket) -> None:
        self._server = uvicorn.Server(config)
        self._listener = listener
        host, port = listener.getsockname()[:2]
        self.url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"

    def run(self) -> None:
        """Serves until Ctrl-C, SIGTERM or `stop`. Requests that are under way are answered first."""
        self._server.run([self._listener])

    def stop(self) -> None:
        self._server.should_exit = True


@contextmanager
def open_server(model: str, options: Options, values: Values, *, owns_process: bool) -> Iterator[Server]:
    with ExitStack() as stack:
        terminal = stack.enter_context(open_terminal(owns_process=owns_process))
        listener = stack.enter_context(_listening(options.host, options.port))
        is_public = not ipaddress.ip_address(listener.getsockname()[0]).is_loopback
        if is_public and not (os.environ.get(TOKEN_VARIABLE) or options.no_auth):
            raise UserError(
                f"--host: other machines can reach {options.host}. Put a secret in {TOKEN_VARIABLE}, which clients "
                "then send as a bearer token, or let anyone in with --no-auth."
            )
        trained = open_to_predict(model, options.schema, values, terminal, options.top_k)
        stack.enter_context(connected(terminal.log, trained.task.job))
        placement = place_models(trained, terminal)
        terminal.say(f"Loading the model on {placement}")
        replicas = stack.enter_context(running_replicas(trained, placement, terminal.say))

        app = build_app(trained, replicas, Limits(options.max_bytes, options.max_queue), with_metrics=True)
        app.add_exception_handler(Exception, partial(_report_failure, terminal))
        config = uvicorn.Config(
            app,
            http=_Protocol,
            log_config=None,
            access_log=False,
            limit_concurrency=_MOST_CONNECTIONS,
            timeout_graceful_shutdown=_SECONDS_TO_FINISH,
        )
        server = Server(config, listener)
        terminal.say(f"Serving at {server.url}/predict, described at {server.url}/docs. Ctrl-C stops it.")
        yield server


class _AppArguments(BaseModel, extra="forbid"):
    model: Text
    overrides: dict[str, object] | list[str] | None = None
    asked: object = Field(None, alias="schema")
    top_k: int | None = None
    max_bytes: PositiveInt = Limits().max_bytes
    max_queue: PositiveInt = Limits().max_queue


def serve_app(arguments: Mapping[str, object]) -> "Application":
    from raytrain.cluster.serve_app import application  # The command does without Ray Serve.

    try:
        given = _AppArguments.model_validate(dict(arguments))
    except ValidationError as error:
        raise UserError(f"serve_app: {explain(error, _AppArguments, {})}") from None
    with open_terminal(owns_process=False) as terminal:
        trained = open_to_predict(
            given.model, as_schema(given.asked), as_values(given.overrides), terminal, given.top_k
        )
    return application(trained, Limits(given.max_bytes, given.max_queue))


def _report_failure(terminal: Terminal, _: Request, error: Exception) -> JSONResponse:
    """uvicorn would only log it, and what libraries log is not shown."""
    terminal.say("Warning: a request failed:\n" + "".join(traceback.format_exception(error)))
    return JSONResponse({"detail": "the server failed; see its terminal for the cause"}, 500)


def _listening(host: str, port: int) -> socket.socket:
    """Takes the port before Ray starts, so that one in use is reported at once."""
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise UserError(f"cannot listen on {host}:{port}: {reason(error)}; choose --host and --port") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Or a small answer waits for an acknowledgement.
    return listener
