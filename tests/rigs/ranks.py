"""Running the loop without Ray: in this process, or on several ranks over gloo."""

import gc
import multiprocessing
import os
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor, wait
from contextlib import closing, suppress
from datetime import timedelta
from itertools import starmap

import torch

from raytrain.commands import steps
from raytrain.commands.choices import resolved_run
from raytrain.commands.extend import extend
from raytrain.events import StepsTrained
from raytrain.inference.locating import starting_model
from raytrain.reporting.model_card import write_model_card
from raytrain.reporting.terminal import open_terminal
from raytrain.storage.files import read_json_lines
from raytrain.storage.run_folder import RunFolder, write_record
from raytrain.tasks.registry import create_task
from raytrain.training.annotations import annotate
from raytrain.training.batches import SplitCollator, local_loader
from raytrain.training.export import evaluate_export, export_model
from raytrain.training.loop import Stopped, Trainer, create_strategy
from raytrain.training.model_setup import build_model
from raytrain.training.step import WorkerStep
from raytrain.training.world import World

CPU = torch.device("cpu")
ALONE = World(CPU)
_PROCESSES = multiprocessing.get_context("forkserver")
_PROCESSES.set_forkserver_preload(["tests.rigs.ranks"])


def make_run(job, command="train", say=lambda text: None):
    """With every `auto` resolved as the command resolves it."""
    folder, task = RunFolder.of(job), create_task(job)
    task.model_folder = starting_model(job, task.model_folder)
    return resolved_run(command, task, folder, starmap, say)


def fit(run, world=ALONE, report=lambda event: None):
    trainer = Trainer(run, world, report)
    trainer.fit(local_loader(run, world))
    return trainer


def first_step(run, shifts=None):
    """The loss and the gradients of step 1, with `shifts` added to the weights."""
    annotate(run, ["train"], ALONE)
    model, batches = build_model(run.task, run.labels), SplitCollator(run, "train", ALONE).collate_step(1)
    for name, shift in (shifts or {}).items():
        model.get_parameter(name).data = model.get_parameter(name).data + shift
    units = sum(batch.loss_units for batch in batches)
    loss = WorkerStep(create_strategy(model, run.job, ALONE), ALONE, batches, units, (0, 1), None).run(run.task)
    return loss.item(), {name: each.grad for name, each in model.named_parameters() if each.requires_grad}


class Killed(Exception):
    pass


def kill_at(step):
    def report(event):
        if isinstance(event, StepsTrained) and event.line["step"] == step:
            raise Killed

    return report


def fit_until(step, run, world):
    """Stop on every rank after `step`, as if killed."""
    trainer = Trainer(run, world, lambda event: None)
    with closing(trainer.fit_in_stages(local_loader(run, world), probes=[step])) as stages:
        next(stages)


def interrupt_at(step, run):
    """As Ctrl-C does."""
    trainer = Trainer(run, ALONE, lambda event: None, lambda: trainer.progress.step == step - 1)
    with suppress(Stopped):
        trainer.fit(local_loader(run, ALONE))
    assert trainer.progress.step == step


def fit_and_finish(run, world=ALONE):
    trainer = fit(run, world)
    trainer.release()
    progress = trainer.progress
    export_model(run, world, progress, run.folder)
    result = evaluate_export(run, world, progress)
    if world.leads:
        write_model_card(run, result)
    return result


def begun(job):
    """The run as `train` has it before its workers start."""
    run = make_run(job)
    with open_terminal(owns_process=False) as terminal:
        extend(run, terminal)
        steps.begin("train", run, terminal)
    return run


def finished(job):
    """The folder as `train` leaves it, less the report."""
    run = begun(job)
    write_record(run.folder.result, fit_and_finish(run))
    return run.folder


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


def on_ranks(function, run, size=2):
    with Ranks(size) as ranks:
        return ranks(function, run)


def _join(world, backend, folder):
    global _world
    _world = world
    gc.freeze()  # As in conftest.py.
    world.settle(threads=1)
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.distributed.init_process_group(
        backend, f"file://{folder}/store", timedelta(seconds=60), world.size, world.rank
    )


def _call(function, run):
    return function(run, _world)


def trained_steps(events):
    return [event.line["step"] for event in events if isinstance(event, StepsTrained)]


def curve(folder, *names):
    """The named figures of each training line, flattened."""
    lines = [line for line in read_json_lines(folder.metrics) if "loss" in line]
    return [line[name] for line in lines for name in names or ("step", "loss", "grad_norm")]
