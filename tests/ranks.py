"""Running the loop without Ray: in this process, or on several ranks over gloo."""

import multiprocessing
import os
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from datetime import timedelta

import torch

from raytrain._run_folder import RunFolder
from raytrain.data._prepare import prepare
from raytrain.tasks._registry import create_task
from raytrain.training._batches import feed_in_process
from raytrain.training._finish import finish
from raytrain.training._loop import Trainer
from raytrain.training._run import Run
from raytrain.training._world import World
from tests.samples import read_jsonl

CPU = torch.device("cpu")
_PROCESSES = multiprocessing.get_context("forkserver")
_PROCESSES.set_forkserver_preload(["tests.ranks"])


def make_run(job, workers=1):
    folder, task = RunFolder.of(job), create_task(job)
    return Run(task, prepare(job.data, task, folder.cache), folder, workers, on_gpu=False)


def fit(run, world=None, report=lambda line: None):
    world = world or World(CPU)
    trainer = Trainer(run, world, report)
    trainer.fit(feed_in_process(run, world.rank))
    return trainer


class Killed(Exception):
    pass


def kill_at(step):
    def report(line):
        if line["step"] == step:
            raise Killed

    return report


def fit_and_finish(run, world=None):
    fit(run, world)
    return finish(run, world or World(CPU))


def on_ranks(function, run):
    """What `function(run, world)` returns on each of the run's ranks."""
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(run.workers, _PROCESSES) as pool:
        ranks = [pool.submit(_as_rank, function, run, rank, folder) for rank in range(run.workers)]
        return [rank.result() for rank in ranks]


def _as_rank(function, run, rank, folder):
    torch.set_num_threads(1)
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "LOCAL_RANK": str(rank)}
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", timedelta(seconds=90), run.workers, rank)
    try:
        return function(run, World(CPU, rank, run.workers))
    finally:
        torch.distributed.destroy_process_group()


def curve(folder, *names):
    """The named figures of each training line, flattened."""
    lines = [line for line in read_jsonl(folder.metrics) if "loss" in line]
    return [line[name] for line in lines for name in names or ("step", "loss", "grad_norm")]
