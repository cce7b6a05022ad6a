"""Running a command on a cluster through Ray's Jobs API."""

import asyncio
import json
import logging
import re
import shlex
import shutil
import sys
import tempfile
import time
import uuid
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import aiohttp
from ray.exceptions import AuthenticationError
from ray.job_submission import JobSubmissionClient

from raytrain.cluster import job_hook
from raytrain.cluster.compat import SETUP_HOOK_VARIABLE, is_jobs_api_failure, without_logs
from raytrain.cluster.nodes import answers
from raytrain.cluster.session import HOLDS_ITS_FOLDER, SUBMITTED
from raytrain.errors import TrainingError, UserError
from raytrain.process import environment
from raytrain.storage.control import STOPPED_ON_REQUEST

MOST_BYTES = 98 * 2**20
"""The dashboard takes a request of 100 MiB, and the archive has headers."""
_SECONDS_TO_SAVE = "120"
"""`ray job stop` sends SIGTERM, and by default kills three seconds later."""
_SECONDS_TO_START = 60
_BEGINS = "[raytrain begins]"
"""Ray's own lines come before it."""


class JobsApi:
    def __init__(self, address: str) -> None:
        self._address = address if "://" in address else f"http://{address}"
        self._shown = re.sub(r"//[^/]*@", "//", self._address)
        if not self._address.startswith(("http://", "https://")):
            raise UserError(f"--address: {self._shown} is not the dashboard's URL, such as http://127.0.0.1:8265")
        logging.disable(logging.INFO)  # Ray's client sets the level of each of its loggers.

    def installed(self, runtime_env: dict[str, Any]) -> dict[str, str]:
        """Gives the versions of Python and of each package that a job gets. It sends only the program that asks."""
        settings = {key: value for key, value in runtime_env.items() if key != "worker_process_setup_hook"}
        with tempfile.TemporaryDirectory(prefix="raytrain-") as scratch:
            (folder := Path(scratch, "job")).mkdir()
            job_id = self.submit([job_hook.MODULE], folder, settings, {"name": "versions"}, None)
        with self._explained():
            info, output = self._wait_for_end(job_id), self._client.get_job_logs(job_id)
            self._client.delete_job(job_id)
        if not (found := re.search(r'^\{"python": .*', output, re.MULTILINE)):
            raise TrainingError(f"the cluster cannot start a job in this runtime environment: {info.message}")
        return dict(json.loads(found[0]))

    def submit(
        self,
        arguments: Sequence[str],
        folder: Path,
        runtime_env: dict[str, Any],
        metadata: dict[str, str],
        hub_token: str | None,
    ) -> str:
        """Runs `python -m` with `arguments` in a copy of `folder`. Returns the job's id."""
        job_id = f"raytrain-{re.sub(r'[^a-zA-Z0-9_-]+', '-', metadata['name'])}-{uuid.uuid4().hex[:6]}"
        settings = dict(runtime_env)
        given, users_hook = settings.pop("env_vars", None) or {}, settings.pop("worker_process_setup_hook", None)
        variables = {
            "RAY_JOB_STOP_WAIT_TIME_S": _SECONDS_TO_SAVE,
            SUBMITTED: "1",
            **given,
            **job_hook.pack(folder, None if "HF_TOKEN" in given else hub_token, users_hook),
            SETUP_HOOK_VARIABLE: f"{job_hook.MODULE}.run",
        }
        # Of an archive, Ray leaves nothing out, whatever `excludes` and its own defaults say.
        archive = shutil.make_archive(str(folder), "zip", folder)
        entrypoint = f'echo "{_BEGINS}"; exec "$RAYTRAIN_PYTHON" -m {shlex.join(arguments)}'
        # Ray would put the address in either variable before the one that it is given.
        with self._explained(), environment(dict.fromkeys(["RAY_ADDRESS", "RAY_API_SERVER_ADDRESS"], self._address)):
            self._client = JobSubmissionClient(self._address)
            self._client.submit_job(
                entrypoint=entrypoint,
                submission_id=job_id,
                runtime_env=settings | {"env_vars": variables, "working_dir": archive},
                metadata=metadata,
            )
        return job_id

    def follow(self, job_id: str) -> int:
        """Prints the job's output as it comes, and returns its exit status."""

        async def print_all() -> bool:
            was_stopped = False
            async for line in self._lines(job_id):
                was_stopped |= line.startswith(STOPPED_ON_REQUEST)
                if line != HOLDS_ITS_FOLDER:
                    print(line, flush=True)
            return was_stopped

        with self._explained(" The run may still be going; check with raytrain status."):
            return 130 if asyncio.run(print_all()) else self._exit_status(job_id)

    def wait_for_start(self, job_id: str) -> int:
        """Waits until the run holds its folder, where the next command looks. If it ends first, returns its status."""

        async def ends_first() -> bool:
            with suppress(TimeoutError):
                async with asyncio.timeout(_SECONDS_TO_START):
                    async for line in self._lines(job_id):
                        if line == HOLDS_ITS_FOLDER:
                            return False
                        print(line, file=sys.stderr)
                    return True
            return False

        with self._explained(" The run may still be going; check with raytrain status."):
            return self._exit_status(job_id) if asyncio.run(ends_first()) else 0

    async def _lines(self, job_id: str) -> AsyncIterator[str]:
        rest, has_begun = "", False
        async for text in self._client.tail_job_logs(job_id):
            *lines, rest = (rest + text).split("\n")
            for line in lines:
                if has_begun and _BEGINS not in line:  # Ray also quotes the command, and not always first.
                    yield line
                has_begun = has_begun or line == _BEGINS

    def _wait_for_end(self, job_id: str) -> Any:
        while not (info := self._client.get_job_info(job_id)).status.is_terminal():
            time.sleep(0.2)
        return info

    def _exit_status(self, job_id: str) -> int:
        if (info := self._wait_for_end(job_id)).status == "SUCCEEDED":
            return 0
        if not info.driver_exit_code or info.driver_exit_code < 0:  # It never ran, or had no chance to say why.
            raise TrainingError(f"the job ended as {info.status}: {without_logs(info.message or '')}")
        return int(info.driver_exit_code)

    @contextmanager
    def _explained(self, more: str = "") -> Iterator[None]:
        try:
            yield
        except (AuthenticationError, OSError, aiohttp.ClientError, RuntimeError) as error:
            # Ray looks for the token before it connects.
            if isinstance(error, AuthenticationError) and self._is_listening():
                raise UserError(
                    f"{self._shown} refused the request (401 or 403): Ray's token is missing or wrong. Put the "
                    "cluster's token in RAY_AUTH_TOKEN or in ~/.ray/auth_token; `ray get-auth-token` on its head "
                    "prints it."
                ) from None
            if isinstance(error, RuntimeError) and not is_jobs_api_failure(error):
                raise
            cause = f": {error}" if isinstance(error, RuntimeError) else ""
            raise (TrainingError if more else UserError)(
                f"cannot reach Ray's Jobs API at {self._shown}{cause}. It is on the dashboard's port, 8265 by default; "
                f"`ssh -L`, `ray dashboard cluster.yaml` or `kubectl port-forward` brings that to this machine.{more}"
            ) from None

    def _is_listening(self) -> bool:
        url = urlsplit(self._address)
        return answers((url.hostname or "", url.port or (443 if url.scheme == "https" else 80)), 5)
