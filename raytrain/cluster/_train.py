"""One run, on a Ray Train worker group."""

import math
import tempfile
import uuid
from pathlib import Path
from typing import Any

import ray.train
from ray.train.torch import TorchConfig, get_device

from raytrain._errors import TrainingError, UserError
from raytrain._files import append_line, remove
from raytrain.cluster._data import feed_from_pool
from raytrain.cluster._launch import launch
from raytrain.cluster._mailbox import relayed_to
from raytrain.cluster._resources import Placement
from raytrain.cluster._torch_trainer import InterruptibleTrainer, LocalConfig, LocalTrainer
from raytrain.job import Job
from raytrain.reporting._terminal import Terminal
from raytrain.training._checkpoint import Checkpoints
from raytrain.training._failures import MicroBatchTooLarge
from raytrain.training._finish import finish
from raytrain.training._journal import Report
from raytrain.training._loop import Trainer
from raytrain.training._run import Run
from raytrain.training._watchdog import BACKEND_GRACE, watched
from raytrain.training._world import World

_SECONDS_TO_MEET = 120


def run_training(job: Job) -> dict[str, Any]:
    return launch("train", job, _train)


def _train(run: Run, placement: Placement, terminal: Terminal) -> dict[str, Any]:
    resumed = Checkpoints(run.folder).latest().step
    terminal.say(f"Training {run.steps:,} steps on {placement}" + (f", from step {resumed:,}" if resumed else ""))
    with (
        terminal.training_progress(run.steps, resumed, run.selection_metric()) as show,
        relayed_to(show) as report,
    ):
        while True:
            try:
                return _fit(run, placement, report)
            except MicroBatchTooLarge as error:
                resumed = Checkpoints(run.folder).latest().step
                append_line(run.folder.restarts, {"cause": str(error), "step": resumed, "max_tokens": error.max_tokens})
                terminal.say(
                    f"Warning: {error}. Going on from step {resumed:,} with train.max_tokens={error.max_tokens}"
                )
                run = run.with_values({"train.max_tokens": error.max_tokens})


def _fit(run: Run, placement: Placement, report: Report) -> dict[str, Any]:
    def train_on_worker() -> dict[str, Any]:
        context = ray.train.get_context()
        world = World(get_device(), context.get_world_rank(), context.get_world_size())

        def work() -> dict[str, Any]:
            world.settle(placement.threads)
            Trainer(run, world, report).fit(feed_from_pool(run, world.rank, placement.collators))
            return finish(run, world)

        return watched(work, world, run.job.scaling.timeout)

    timeout = math.ceil(max(run.job.scaling.timeout * BACKEND_GRACE, _SECONDS_TO_MEET))
    # Ray's own state is of no use afterwards: a run resumes from its checkpoints.
    scratch = run.folder.path / ".ray"
    with tempfile.TemporaryDirectory(prefix="raytrain-") as private:
        trainer_class: Any = LocalTrainer if placement.embedded else InterruptibleTrainer
        trainer = trainer_class(
            train_on_worker,
            torch_config=LocalConfig(timeout_s=timeout, meeting_folder=Path(private))
            if placement.embedded
            else TorchConfig(timeout_s=timeout),
            scaling_config=ray.train.ScalingConfig(
                num_workers=placement.workers,
                use_gpu=placement.on_gpu,
                resources_per_worker=placement.resources,
            ),
            run_config=ray.train.RunConfig(name=f"{run.job.name}-{uuid.uuid4().hex[:8]}", storage_path=str(scratch)),
        )
        try:
            return dict(trainer.fit().return_value)
        except ray.train.WorkerGroupError as error:
            for failure in error.worker_failures.values():
                if isinstance(failure, UserError | TrainingError):
                    raise failure from None
            raise
        finally:
            remove(scratch)
