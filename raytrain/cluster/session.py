"""Connecting to Ray: the caller's connection, the cluster in `RAY_ADDRESS`, or an embedded one."""

import gc
import logging
import math
import os
import secrets
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
import ray
from ray._private import ray_constants
from ray._private.utils import get_num_cpus

from raytrain.errors import UserError

EMBEDDED_LABEL = "raytrain/embedded"
_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
_EMBEDDED_ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Despite its name, binds to loopback on Linux too.
    "GLOO_SOCKET_IFNAME": _LOOPBACK,
    "NCCL_SOCKET_IFNAME": _LOOPBACK,
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled:",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_worker_niceness": "0",  # By default Ray's own processes outrank the training.
    "RAY_enable_metrics_collection": "0",  # No dashboard is there to show them.
    "RAY_COLOR_PREFIX": "0",
}
# Ray keeps the first token that a process uses, so every embedded Ray of this process has the same one.
_TOKEN = os.environ.get("RAY_AUTH_TOKEN") or secrets.token_hex(32)


def cluster_is_given() -> bool:
    """Inside a Ray job, `RAY_ADDRESS` is set."""
    return ray.is_initialized() or os.environ.get("RAY_ADDRESS", "local") not in ("local", "")


def in_temporary_job_folder(path: Path) -> bool:
    return "runtime_resources" in path.resolve().parts


@contextmanager
def connected() -> Iterator[None]:
    if ray.is_initialized():
        yield
    elif cluster_is_given():
        if "://" in os.environ["RAY_ADDRESS"]:
            raise UserError("RAY_ADDRESS: a run's driver must be on the cluster; from outside, use raytrain submit")
        try:
            connection = ray.init()
        except ConnectionError as error:
            raise UserError(f"RAY_ADDRESS: {error}") from None
        with connection:
            yield
    else:
        with _embedded():
            yield


@contextmanager
def _embedded() -> Iterator[None]:
    others, started = set(psutil.Process().children()), set[psutil.Process]()
    with ExitStack() as stack:
        # Ray asks cloud metadata services where it runs, even with usage statistics off, unless it
        # finds this file in the home folder. So its own processes get a home of their own.
        home = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="raytrain-")))
        (home / "ray_bootstrap_config.yaml").write_text("{}")
        real_home = str(Path.home())
        stack.enter_context(environment(_EMBEDDED_ENVIRONMENT))
        stack.callback(setattr, ray_constants, "ENABLE_RAY_CLUSTER", ray_constants.ENABLE_RAY_CLUSTER)
        ray_constants.ENABLE_RAY_CLUSTER = False  # Ray read the variable when it was imported.
        stack.enter_context(environment({"RAY_AUTH_TOKEN": _TOKEN}))
        stack.callback(_shut_down, started)
        with environment({"HOME": str(home)}), ExitStack() as starting:
            # Not at the end, when a tracker or the caller may have processes too.
            starting.callback(lambda: started.update(set(psutil.Process().children()) - others))
            ray.init(
                "local",
                num_cpus=usable_cores(),
                include_dashboard=False,
                labels={EMBEDDED_LABEL: "true"},
                logging_level=logging.INFO,
                runtime_env={"env_vars": {"HOME": real_home}, "worker_process_setup_hook": _setup_hook()},
            )
        yield


def _setup_hook() -> Callable[[], None]:
    """Workers collect garbage as seldom as this process. A closure, so that Ray's own need not import raytrain."""
    thresholds = gc.get_threshold()
    return lambda: gc.set_threshold(*thresholds)


def usable_cores() -> int:
    """Ray knows of a container's limit, but not of `taskset` or a Slurm allocation."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else math.inf
    return max(int(min(get_num_cpus(), allowed)), 1)


def _shut_down(started: set[psutil.Process]) -> None:
    for process in list(started):
        with suppress(psutil.NoSuchProcess):
            started.update(process.children(recursive=True))
    ray.shutdown()
    for process in started:  # Workers outlive `shutdown` by some seconds.
        with suppress(psutil.NoSuchProcess):
            process.kill()


@contextmanager
def environment(values: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value
