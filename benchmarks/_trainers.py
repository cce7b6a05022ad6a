"""The speed and the peak memory of a whole trainer, raytrain's or a peer's, alone in a process of its own."""

import multiprocessing
import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from benchmarks._common import prepared
from raytrain import Job
from raytrain.tasks.contract import Batch
from raytrain.training.batches import local_loader
from raytrain.training.loop import Trainer
from raytrain.training.world import lone_world

PROCESSES = multiprocessing.get_context("forkserver")
Side = Callable[[Job, list[int]], None]
"""It trains, and lists the work of each step, in tokens or in rows."""


class Figures(NamedTuple):
    work_per_second: float
    peak_bytes: int
    """Above what the process held after its imports."""


class Done(BaseException):
    """Before the side saves anything."""


def train_raytrain(job: Job, work: list[int], unit: str = "tokens", **train: object) -> None:
    run = prepared(job.replace({f"train.{key}": value for key, value in train.items()}))
    world = lone_world(False, torch.get_num_threads())

    def feed(steps: range) -> Iterator[list[Batch]]:
        for batches in local_loader(run, world)(steps):
            work.append(sum(getattr(batch, unit) for batch in batches))
            yield batches

    Trainer(run, world, lambda event: None).fit(feed)


def measured(side: Side, job: Job) -> Figures:
    """Of all steps but the first."""
    with ProcessPoolExecutor(1, PROCESSES) as process:
        return process.submit(_measure, side, job).result()


def _measure(side: Side, job: Job) -> Figures:
    with Path(job.storage, "side.log").open("w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    idle, work, times = psutil.Process().memory_info().rss, [], []

    def after_update(*_: object) -> None:
        times.append(time.perf_counter())
        if len(times) == job.train.max_steps:
            raise Done

    register_optimizer_step_post_hook(after_update)
    with suppress(Done):
        side(job, work)
    peak = int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024
    return Figures(sum(work[1 : len(times)]) / (times[-1] - times[0]), peak - idle)
