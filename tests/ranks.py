"""Running the loop without Ray: in this process, or on several ranks over gloo."""

import multiprocessing
import os
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor, wait
from contextlib import closing
from datetime import timedelta

import torch

from raytrain.data.prepare import prepare
from raytrain.storage.files import read_json_lines
from raytrain.storage.run_folder import RunFolder
from raytrain.tasks.registry import create_task
from raytrain.training.batches import feed_in_process
from raytrain.training.export import finish
from raytrain.training.loop import Trainer
from raytrain.training.run import Run
from raytrain.training.world import World

CPU = torch.device("cpu")
_PROCESSES = multiprocessing.get_context("forkserver")
_PROCESSES.set_forkserver_preload(["tests.ranks"])


def make_run(job, workers=1):
    folder, task = RunFolder.of(job), create_task(job)
    return Run(task, prepare(job, task, folder.cache), folder, workers, on_gpu=False)


def fit(run, world=None, report=lambda line: None):
    world = world or World(CPU)
    trainer = Trainer(run, world, report)
    trainer.fit(feed_in_process(run, world.rank))
    return trainer


class Killed(Exception):
    pass


def kill_at(step):
    def report(line):
        if line.get("step") == step:
            raise Killed

    return report


def fit_until(step, run, world):
    """Stop on every rank after `step`, as if killed."""
    trainer = Trainer(run, world, lambda line: None)
    with closing(trainer.fit_in_stages(feed_in_process(run, world.rank), probes=[step])) as stages:
        next(stages)


def fit_and_finish(run, world=None):
    fit(run, world)
    return finish(run, world or World(CPU))


class Ranks:
    """Processes that keep their group from call to call, since DeepSpeed cannot be started twice in one."""

    def __init__(self, size, device=CPU, backend="gloo"):
        self._folder = tempfile.TemporaryDirectory()
        self._pools = [
            ProcessPoolExecutor(1, _PROCESSES, _join, (World(device, rank, size), backend, self._folder.name))
            for rank in range(size)
        ]

    def start(self, function, run):
        return [pool.submit(_call, function, run) for pool in self._pools]

    def __call__(self, function, run):
        """What `function(run, world)` returns on each rank."""
        started = self.start(function, run)
        wait(started)
        return [rank.result() for rank in started]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for pool in self._pools:
            for process in pool._processes.values():
                process.kill()
            pool.shutdown()
        self._folder.cleanup()


def on_ranks(function, run):
    with Ranks(run.workers) as ranks:
        return ranks(function, run)


def _join(world, backend, folder):
    global _world
    _world = world
    world.settle(threads=1)
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.distributed.init_process_group(
        backend, f"file://{folder}/store", timedelta(seconds=60), world.size, world.rank
    )


def _call(function, run):
    return function(run, _world)


def curve(folder, *names):
    """The named figures of each training line, flattened."""
    lines = [line for line in read_json_lines(folder.metrics) if "loss" in line]
    return [line[name] for line in lines for name in names or ("step", "loss", "grad_norm")]
