"""`TorchTrainer`, adjusted for Ctrl-C and for an embedded Ray. Ray's controller imports it, so it stays light."""

import os
import uuid
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import ray
import torch
from ray.train.torch import TorchConfig
from ray.train.torch.config import _TorchBackend
from ray.train.v2.torch.torch_trainer import TorchTrainer

_SECONDS_TO_ABORT = 20


class InterruptibleTrainer(TorchTrainer):
    """Ctrl-C stops the workers and raises `KeyboardInterrupt`. Ray's own handler ends the whole process."""

    _controller: Any = None
    _idle_callbacks: tuple[str, ...] = ("DatasetsCallback",)  # It starts an actor, to serve `datasets=`.

    def _create_default_callbacks(self) -> list[Any]:
        callbacks = super()._create_default_callbacks()
        return [callback for callback in callbacks if type(callback).__name__ not in self._idle_callbacks]

    def _register_sigint_handler(self, controller: Any) -> None:
        self._controller = controller

    def fit(self) -> Any:
        try:
            return super().fit()
        except KeyboardInterrupt:
            if self._controller:
                ray.wait([self._controller.abort.remote()], timeout=_SECONDS_TO_ABORT)
            raise
        finally:
            self._controller = None


class LocalTrainer(InterruptibleTrainer):
    # The cleaner needs the dashboard, and says so in the log every second.
    _idle_callbacks = (*InterruptibleTrainer._idle_callbacks, "PlacementGroupCleanerCallback")


@dataclass
class LocalConfig(TorchConfig):
    """The workers meet through a file, since torch's TCP store listens on every interface."""

    meeting_folder: Path = Path()

    @property
    def backend_cls(self) -> type:
        return _LocalBackend


class _LocalBackend(_TorchBackend):
    def on_start(self, worker_group: Any, backend_config: Any) -> None:
        size = len(worker_group)
        backend = "nccl" if worker_group.get_resources_per_worker().get("GPU") else "gloo"
        meeting = f"file://{backend_config.meeting_folder / uuid.uuid4().hex}"
        timeout = timedelta(seconds=backend_config.timeout_s)

        def join(rank: int) -> None:
            os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")
            torch.distributed.init_process_group(backend, meeting, timeout, size, rank)

        ray.get([worker_group.execute_single_async(rank, join, rank) for rank in range(size)])
