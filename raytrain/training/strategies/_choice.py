"""The strategy that a job names."""

import os

from raytrain.job import Job
from raytrain.tasks._task import TaskModel
from raytrain.training._world import World
from raytrain.training.strategies._base import Strategy
from raytrain.training.strategies._torch import DataParallel, FullySharded


def create_strategy(model: TaskModel, job: Job, world: World) -> Strategy:
    if job.scaling.strategy == "ddp":
        return DataParallel(model, job, world)
    if job.scaling.strategy == "fsdp":
        return FullySharded(model, job, world)
    # DeepSpeed would take a GPU wherever it sees one, and finds its own by LOCAL_RANK.
    os.environ["DS_ACCELERATOR"] = world.device.type
    os.environ["LOCAL_RANK"] = str(world.device.index or 0)
    from raytrain.training.strategies._deepspeed import ZeroRedundancy

    return ZeroRedundancy(model, job, world)
