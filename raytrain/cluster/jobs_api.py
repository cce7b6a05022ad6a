"""Running a command on a cluster through Ray's Jobs API."""

import asyncio
import logging
import re
import sys
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import aiohttp
from ray.exceptions import AuthenticationError
from ray.job_submission import JobSubmissionClient

from raytrain.errors import TrainingError, UserError
from raytrain.process import environment

_SECONDS_TO_SAVE = "120"
"""`ray job stop` sends SIGTERM, and by default kills three seconds later."""


def run_as_job(entrypoint: str, name: str, address: str, runtime_env: dict[str, Any], *, detach: bool) -> int:
    """Prints the job's output as it comes, and returns its exit status."""
    variables = {"RAY_JOB_STOP_WAIT_TIME_S": _SECONDS_TO_SAVE, **(runtime_env.get("env_vars") or {})}
    address = address if "://" in address else f"http://{address}"
    shown = re.sub(r"//[^/]*@", "//", address)
    if not address.startswith(("http://", "https://")):
        raise UserError(f"--address: {shown} is not the dashboard's URL, such as http://127.0.0.1:8265")
    name = f"raytrain-{re.sub(r'[^a-zA-Z0-9_-]+', '-', name)}-{uuid.uuid4().hex[:6]}"
    logging.getLogger("ray").setLevel(logging.WARNING)
    with _explained(shown):
        # Ray would put the address in either variable before the one that it is given.
        with environment({"RAY_ADDRESS": address, "RAY_API_SERVER_ADDRESS": address}):
            client = JobSubmissionClient(address)
        client.submit_job(entrypoint=entrypoint, submission_id=name, runtime_env=runtime_env | {"env_vars": variables})
    later = f"ray job logs --follow --address {shown} {name}, or ray job stop with the same arguments"
    print(f"Submitted {name}", file=sys.stderr)
    try:
        if not detach:
            with _explained(shown, f" The job may well go on: {later}"):
                return _follow(client, name)
    except KeyboardInterrupt:
        print(f"The job goes on: {later}", file=sys.stderr)
        return 130
    print(name)
    print(f"To follow it: {later}", file=sys.stderr)
    return 0


def _follow(client: JobSubmissionClient, name: str) -> int:
    async def print_output() -> None:
        async for text in client.tail_job_logs(name):
            print(text, end="", flush=True)

    asyncio.run(print_output())
    while not (info := client.get_job_info(name)).status.is_terminal():
        time.sleep(1)
    if info.status == "SUCCEEDED":
        return 0
    if not info.driver_exit_code or info.driver_exit_code < 0:  # It never ran, or had no chance to say why.
        raise TrainingError(f"the job ended as {info.status}: {(info.message or '').partition('last available')[0]}")
    return int(info.driver_exit_code)


@contextmanager
def _explained(address: str, more: str = "") -> Iterator[None]:
    try:
        yield
    except AuthenticationError:
        raise UserError(
            f"{address} refused the request (401 or 403): Ray's token is missing or wrong. Put the cluster's token "
            "in RAY_AUTH_TOKEN or in ~/.ray/auth_token; `ray get-auth-token` on its head prints it."
        ) from None
    except (OSError, aiohttp.ClientError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not re.search("status code|WebSocket|Version check", str(error)):
            raise
        cause = f": {error}" if isinstance(error, RuntimeError) else ""
        raise (TrainingError if more else UserError)(
            f"cannot reach Ray's Jobs API at {address}{cause}. It is on the dashboard's port, 8265 by default; "
            f"`ray dashboard cluster.yaml` or `kubectl port-forward` brings that to this machine.{more}"
        ) from None
