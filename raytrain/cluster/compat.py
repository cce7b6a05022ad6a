"""Every use of Ray's internals and of the wording of its errors, so that a new Ray needs checking in one place.

Ray Train and Ray Data take seconds to import, so they are imported only by the functions that need them.
"""

import os
import pickle
import re
import sys
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO, TypeVar, cast

import ray
from packaging.version import Version
from ray._common.utils import get_system_memory
from ray._private import accelerators, ray_constants, ray_logging, state, utils, worker

from raytrain.process import environment

if TYPE_CHECKING:
    from ray.data import Dataset

SETUP_HOOK_VARIABLE = ray_constants.WORKER_PROCESS_SETUP_HOOK_ENV_VAR
"""Unlike `worker_process_setup_hook`, it also reaches the process that starts a job's command."""
LAUNCHER_FILE = "ray_bootstrap_config.yaml"
"""`ray up` leaves its configuration under this name in the head's home folder."""
JOB_FOLDERS = "runtime_resources"
"""Each job's working folder lies below a folder of this name."""
TRAIN_FILES = (".validate_storage_marker", "checkpoint_manager_snapshot.json")
"""Ray Train writes these to a run's folder."""
EMBEDDED_SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled:",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_worker_niceness": "0",  # By default Ray's own processes outrank the training.
    "RAY_enable_metrics_collection": "0",  # No dashboard is there to show them.
    "RAY_COLOR_PREFIX": "0",
    "RAY_enable_worker_prestart": "0",  # They would lack the runtime environment, and so never be used.
    "RAY_prestart_worker_first_driver": "0",
}
_T = TypeVar("_T")
_SECONDS_TO_ABORT = 20
_REST_SECONDS = 0.05
_TRACKING = "RAY_TRAIN_ENABLE_STATE_TRACKING"
_TRAIN_ENVIRONMENT = {
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",  # The driver looks for draining nodes itself.
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",  # So long may a worker's end, or its death, go unseen.
}


def cores_in_container() -> float:
    return utils.get_num_cpus()


def can_fork_workers() -> bool:
    """Not with a GPU: if a library touches CUDA as it is imported, no fork can use it. Nor on macOS, which forbids it.

    Ray 2.58 reads a worker's job id as it is imported, which is before the fork.
    """
    has_gpu = any(each.get_current_node_num_accelerators() for each in accelerators.get_all_accelerator_managers())
    return sys.platform == "linux" and not has_gpu and Version(ray.__version__) >= Version("2.61")


def free_resources() -> dict[str, dict[str, float]]:
    """Returns what each node has free, by its id."""
    return dict(state.available_resources_per_node())


def draining_nodes() -> set[str]:
    return set(state.state.get_draining_nodes())


def was_launched() -> bool:
    """Whether `ray up` or KubeRay started the cluster. They name the type of each node that they start."""
    driver: Any = worker.global_worker
    return any(node.node_type_name for node in driver.gcs_client.get_all_node_info().values())


def node_of_actor(actor_id: str) -> str:
    return str(state.actors(actor_id)["Address"]["NodeID"])


def is_alive(actor: Any) -> bool:
    return bool(state.actors(actor._actor_id.hex())["State"] == "ALIVE")


def reread_environment() -> None:
    """Ray's core reads its variables as it is imported, and keeps the first token that it has used."""
    core: Any = ray._raylet
    core.Config.initialize("")
    core.AuthenticationTokenLoader.instance().reset_cache()


def restarts_of_this_actor() -> int:
    return int(state.actors(ray.get_runtime_context().get_actor_id())["NumRestarts"])


@contextmanager
def listening_on_loopback() -> Iterator[None]:
    before = ray_constants.ENABLE_RAY_CLUSTER
    ray_constants.ENABLE_RAY_CLUSTER = False  # Ray read the variable when it was imported.
    try:
        with environment({"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}):  # Despite its name, it holds on Linux too.
            yield
    finally:
        ray_constants.ENABLE_RAY_CLUSTER = before


def send_worker_output_to(log: TextIO) -> None:
    """Workers' output goes to `log` in place of this process's streams, until Ray is shut down."""
    dispatcher = ray_logging.global_worker_stdstream_dispatcher
    dispatcher.remove_handler("ray_print_logs")
    dispatcher.add_handler("ray_print_logs", partial(worker.print_worker_logs, print_file=log))


def ordered(dataset: "Dataset", name: str, bytes_ahead: int | None = None) -> "Dataset":
    """Makes Ray Data keep the order of blocks, show nothing, and work no further ahead than `bytes_ahead`."""
    context, options = dataset.context, dataset.context.execution_options
    dataset.set_name(name)
    options.preserve_order = True
    if bytes_ahead:
        options.resource_limits = options.resource_limits.copy(object_store_memory=bytes_ahead)
    context.raise_original_map_exception = True  # Or a fault in the job would pass for one of Ray's.
    context.enable_progress_bars = False
    context.custom_execution_callback_classes = [_resting_callback()]
    return dataset


@cache
def _resting_callback() -> type:
    """Once Ray Data is as far ahead as it may be, its scheduler spins, and takes a core and the GIL from training."""
    from ray.data._internal.execution.execution_callback import ExecutionCallback

    class Rest(ExecutionCallback):
        def on_execution_step(self, executor: object) -> None:
            time.sleep(_REST_SECONDS)

    return Rest


def start_ray_data_services() -> None:
    """Starts them on the driver's node. They outlive the job, and their node can then neither leave nor be lost."""
    from ray.data._internal.execution.node_trackers.actor_location import get_or_create_actor_location_tracker
    from ray.data._internal.stats import get_or_create_stats_actor

    get_or_create_stats_actor()
    get_or_create_actor_location_tracker()


def error_of_trial(trial: Any) -> BaseException | None:
    """Tune's `get_pickled_error` looks in the storage, where Tune has yet to copy this file of its own."""
    return pickle.loads(Path(trial.pickled_error_file).read_bytes()) if trial.pickled_error_file else None


def stop_paused_trial(controller: Any, trial: Any) -> None:
    """Ray 2.58 would leave it as paused in the stored experiment."""
    controller.stop_trial(trial)
    controller._tune_controller._mark_trial_to_checkpoint(trial)


def failures_in(error: Exception) -> tuple[BaseException | None, dict[int, BaseException]]:
    """What Ray Train's controller failed with, if it did, and what each worker failed with, by its rank."""
    return getattr(error, "controller_failure", None), getattr(error, "worker_failures", {})


def has_lost_peer(failure: BaseException) -> bool:
    """Only the wording tells, since gloo raises a plain `RuntimeError` when another worker's connection closes."""
    return "gloo/transport" in str(failure)


def is_jobs_api_failure(error: RuntimeError) -> bool:
    """Only the wording tells, since the client raises a plain `RuntimeError` for every bad answer."""
    return bool(re.search("status code|WebSocket|Version check", str(error)))


def without_logs(job_message: str) -> str:
    return job_message.partition("last available")[0]


def is_startup_timeout(failure: object) -> bool:
    from ray.train.v2._internal.exceptions import WorkerGroupStartupTimeoutError

    return isinstance(failure, WorkerGroupStartupTimeoutError)


def memory_in_container() -> int:
    """Returns the container's limit in bytes, or else all that the machine has."""
    return int(get_system_memory())


def is_dead_worker(failure: object) -> bool:
    from ray.train.v2._internal.exceptions import RayTrainError

    return isinstance(failure, RayTrainError)


def was_ended_for_memory(failure: object) -> bool:
    """Ray ends a process before the kernel would. Train and Tune each wrap that error in one of their own."""
    if isinstance(failure, ray.exceptions.OutOfMemoryError):
        return True
    inner = getattr(failure, "health_check_failure", None) or getattr(failure, "__cause__", None)
    return inner is not None and was_ended_for_memory(inner)


def fit_torch_trainer(
    work: Callable[[], _T],
    before_meeting: Callable[[Any], None],
    controllers: list[Any],
    *,
    embedded: bool,
    timeout: int,
    **configs: Any,
) -> _T:
    """What `work` returns on rank 0. Ctrl-C stops the workers and is raised, where Ray would end the whole process.

    `before_meeting` is given a function that runs another on each worker. Train's actor is put in `controllers`.
    """
    from ray.train.v2.torch.torch_trainer import TorchTrainer

    # One starts an actor to serve `datasets=`. The other needs the dashboard, and says so in the log every second.
    idle = {"DatasetsCallback", *(["PlacementGroupCleanerCallback"] if embedded else [])}

    class Trainer(TorchTrainer):
        def _create_default_callbacks(self) -> Any:
            return [each for each in super()._create_default_callbacks() if type(each).__name__ not in idle]

        def _register_sigint_handler(self, controller: object) -> None:
            controllers.append(controller)

    # The dashboard lists runs only with this.
    tracked = {} if embedded or _TRACKING in os.environ else {_TRACKING: "1"}
    with environment(_TRAIN_ENVIRONMENT | tracked), tempfile.TemporaryDirectory(prefix="raytrain-") as private:
        backend = _torch_config(before_meeting, private if embedded else None)(timeout_s=timeout)
        try:
            result: Any = Trainer(work, torch_config=backend, **configs).fit()
            return cast(_T, result.return_value)
        except KeyboardInterrupt:
            ray.wait([controller.abort.remote() for controller in controllers], timeout=_SECONDS_TO_ABORT)
            raise
        finally:
            controllers.clear()


def _torch_config(before_meeting: Callable[[Any], None], folder: str | None) -> type:
    """With a `folder`, the workers meet through a file there, since torch's TCP store listens on every interface."""
    from ray.train.torch.config import TorchConfig, _TorchBackend
    from torch.distributed import init_process_group

    class Backend(_TorchBackend):
        def on_start(self, worker_group: Any, backend_config: Any) -> None:
            before_meeting(worker_group.execute)
            if not folder:
                super().on_start(worker_group, backend_config)
                return
            size, timeout = len(worker_group), timedelta(seconds=backend_config.timeout_s)
            backend = "nccl" if worker_group.get_resources_per_worker().get("GPU") else "gloo"
            meeting = f"file://{folder}/{uuid.uuid4().hex}"

            def join(rank: int) -> None:
                os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")
                init_process_group(backend, meeting, timeout, size, rank)

            ray.get([worker_group.execute_single_async(rank, join, rank) for rank in range(size)])

    class Config(TorchConfig):
        @property
        def backend_cls(self) -> type:
            return Backend

    return Config
