"""Connecting to Ray: the caller's connection, the cluster in `RAY_ADDRESS`, or an embedded one."""

import gc
import json
import logging
import math
import os
import secrets
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TextIO

import psutil
import ray

from raytrain.cluster import compat
from raytrain.cluster.hub_token import hub_token_for
from raytrain.errors import TrainingError, UserError
from raytrain.job import Job
from raytrain.process import environment
from raytrain.storage.paths import in_ray_job, locate

EMBEDDED_LABEL = "raytrain/embedded"
SUBMITTED = "RAYTRAIN_SUBMITTED"
HOLDS_ITS_FOLDER = "[raytrain holds its folder]"
"""A driver that has the variable `SUBMITTED` prints this line, for `raytrain submit --detach` to wait for."""
_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
_EMBEDDED_ENVIRONMENT = {"GLOO_SOCKET_IFNAME": _LOOPBACK, "NCCL_SOCKET_IFNAME": _LOOPBACK, **compat.EMBEDDED_SETTINGS}
_WORKER_SCRIPT = str(Path(__file__).with_name("forked_worker.py"))
_fork_servers: list[str] = []


def cluster_is_given() -> bool:
    """Inside a Ray job, `RAY_ADDRESS` is set."""
    return ray.is_initialized() or os.environ.get("RAY_ADDRESS", "local") not in ("local", "")


def check_storage_lasts(job: Job, *, submitting: bool = False) -> None:
    if not isinstance(storage := locate(job.storage), Path):
        return
    if not Path(job.storage).is_absolute() if submitting else compat.JOB_FOLDERS in storage.resolve().parts:
        raise UserError(
            f"storage: '{job.storage}' lies in the Ray job's working folder, which is deleted when the job ends. Give "
            "storage that lasts: a URI, as in storage=s3://bucket/runs, or a path on a mount that all nodes share."
        )


@contextmanager
def connected(log: TextIO | None = None, job: Job | None = None) -> Iterator[None]:
    """What workers print goes to `log`, and they get the hub token for `job`, unless the connection is the caller's."""
    if ray.is_initialized():
        yield
        return
    on_termination = signal.getsignal(signal.SIGTERM)
    with _joined(job) if cluster_is_given() else _embedded():
        if on_termination is not None and signal.getsignal(signal.SIGTERM) != on_termination:
            signal.signal(signal.SIGTERM, on_termination)  # Ray sets its own, and never takes it back.
        if log:
            compat.send_worker_output_to(log)
        yield


@contextmanager
def fork_server(*tasks: str) -> Iterator[None]:
    """An embedded Ray that starts meanwhile has its workers forked, with the modules of these tasks imported."""
    if _fork_servers or cluster_is_given() or not compat.can_fork_workers():
        yield
        return
    with ExitStack() as stack:
        folder = tempfile.TemporaryDirectory(prefix="raytrain-", dir=os.environ.get("RAY_TMPDIR"))  # A short path.
        address = str(Path(stack.enter_context(folder), "forks"))
        with socket.socket(socket.AF_UNIX) as listener, compat.listening_on_loopback():
            listener.bind(address)
            listener.listen(socket.SOMAXCONN)
            server = subprocess.Popen(
                [sys.executable, "-P", _WORKER_SCRIPT, "server", str(listener.fileno()), json.dumps(sys.path), *tasks],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,  # The driver imports the same, and shows what that prints.
                pass_fds=[listener.fileno()],
                env={"OMP_NUM_THREADS": "1", **os.environ, **_EMBEDDED_ENVIRONMENT},
                start_new_session=True,
            )
        stack.enter_context(server)
        stack.callback(_kill, {psutil.Process(server.pid)})
        _fork_servers.append(shlex.join([sys.executable, "-IS", _WORKER_SCRIPT, "client", address]))
        stack.callback(_fork_servers.pop)
        yield


@contextmanager
def _joined(job: Job | None) -> Iterator[None]:
    if "://" in os.environ["RAY_ADDRESS"]:
        raise UserError("RAY_ADDRESS: a run's driver must be on the cluster; from outside, use raytrain submit")
    token = None if in_ray_job() else hub_token_for(job)  # A Ray job's workers have the environment of its driver.
    runtime_env = {"worker_process_setup_hook": _token_hook(token)} if token else None
    with _explaining_failed_start():
        try:
            connection = ray.init(logging_level=logging.WARNING, runtime_env=runtime_env)
        except ConnectionError as error:
            raise UserError(f"RAY_ADDRESS: {error}") from None
    with connection:
        yield


@contextmanager
def _embedded() -> Iterator[None]:
    others, started = set(psutil.Process().children()), set[psutil.Process]()
    with ExitStack() as stack:
        # Ray asks cloud metadata services where it runs, even with usage statistics off, unless it
        # finds this file in the home folder. So its own processes get a home of their own.
        home = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="raytrain-")))
        (home / compat.LAUNCHER_FILE).write_text("{}")
        real_home, forked = str(Path.home()), {"py_executable": _fork_servers[0]} if _fork_servers else {}
        stack.callback(compat.reread_environment)  # For whatever Ray the caller uses next.
        stack.enter_context(environment(_EMBEDDED_ENVIRONMENT))
        stack.enter_context(compat.listening_on_loopback())
        token = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}  # Ray 2.58 has none by default.
        stack.enter_context(environment({name: os.environ.get(name) or value for name, value in token.items()}))
        compat.reread_environment()
        stack.callback(_kill, started, first=ray.shutdown)
        with environment({"HOME": str(home)}), _explaining_failed_start(), ExitStack() as starting:
            # Not at the end, when a tracker or the caller may have processes too.
            starting.callback(lambda: started.update(set(psutil.Process().children()) - others))
            ray.init(
                "local",
                num_cpus=usable_cores(),
                include_dashboard=False,
                labels={EMBEDDED_LABEL: "true"},
                logging_level=logging.WARNING,
                runtime_env={"env_vars": {"HOME": real_home}, "worker_process_setup_hook": _setup_hook(), **forked},
            )
        yield


@contextmanager
def _explaining_failed_start() -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # noqa: BLE001 - For a timeout, Ray raises a bare `Exception`, among others.
        cause = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
        logs = Path(os.environ.get("RAY_TMPDIR") or tempfile.gettempdir(), "ray/session_latest/logs")
        raise TrainingError(
            f"Ray did not start: {cause}. If the machine is busy, or short of memory or disk, free some and repeat "
            f"the command. Ray's own logs are in {logs}"
        ) from None


def _setup_hook() -> Callable[[], None]:
    """Workers collect garbage as seldom as this process. A closure, so that Ray's own need not import raytrain."""
    thresholds = gc.get_threshold()
    return lambda: gc.set_threshold(*thresholds)


def _token_hook(token: str) -> Callable[[], None]:
    """This replaces `env_vars`, which Ray puts on each worker's command line and shows in its Jobs API."""
    return lambda: os.environ.update(HF_TOKEN=token)


def usable_cores() -> int:
    """Ray knows of a container's limit, but not of `taskset` or a Slurm allocation."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else math.inf
    return max(int(min(compat.cores_in_container(), allowed)), 1)


def _kill(started: set[psutil.Process], first: Callable[[], None] = lambda: None) -> None:
    """Kills these processes, and all that they have started."""
    for process in list(started):
        with suppress(psutil.NoSuchProcess):
            started.update(process.children(recursive=True))
    first()
    for process in started:  # Workers outlive Ray's `shutdown` by some seconds.
        with suppress(psutil.NoSuchProcess):
            process.kill()
