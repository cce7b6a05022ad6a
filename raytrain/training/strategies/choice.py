"""The strategy that a job names."""

import os

from raytrain.job import Job
from raytrain.tasks.contract import TaskModel
from raytrain.training.strategies.ddp_fsdp import DataParallel, FullySharded
from raytrain.training.strategies.strategy import Strategy
from raytrain.training.world import World


def create_strategy(model: TaskModel, job: Job, world: World) -> Strategy:
    if job.scaling.strategy == "ddp":
        return DataParallel(model, job, world)
    if job.scaling.strategy == "fsdp":
        return FullySharded(model, job, world)
    # DeepSpeed would take a GPU wherever it sees one, and finds its own by LOCAL_RANK.
    os.environ["DS_ACCELERATOR"] = world.device.type
    os.environ["LOCAL_RANK"] = str(world.device.index or 0)
    from raytrain.training.strategies.zero import ZeroRedundancy

    return ZeroRedundancy(model, job, world)
