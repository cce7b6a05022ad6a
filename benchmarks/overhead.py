"""What Ray costs: a step on two workers, and the wait for batches of four workers with a stand-in step of 25 ms.

python -m benchmarks.overhead DATA
"""

import argparse
import os
import statistics
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from benchmarks._common import (
    MINILM,
    command_line,
    prepared,
    run_python,
    run_raytrain,
    spread,
    tiny_encoder,
    training_lines,
    write_job,
)
from raytrain import Job

_WARM_STEPS = 20


def two_workers(job: Job) -> dict[str, float]:
    job = job.replace({"train.max_steps": 50, "scaling.workers": 2})
    bare = job.replace({"name": "torchrun"})
    prepared(bare)
    torchrun = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"
    run_python(*torchrun, "-m", "benchmarks.overhead", "--rank-of", write_job(bare))
    run_raytrain(job)
    alone, on_ray = (
        statistics.mean(line["step_seconds"] for line in training_lines(each) if line["step"] > _WARM_STEPS)
        for each in (bare, job)
    )
    return {"torchrun, ms": 1000 * alone, "Ray, ms": 1000 * on_ray, "ratio": on_ray / alone}


def train_under_torchrun(job_file: str) -> None:
    import torch

    from raytrain.cluster.session import usable_cores
    from raytrain.training.batches import local_loader
    from raytrain.training.loop import Trainer
    from raytrain.training.world import World

    torch.distributed.init_process_group("gloo")
    world = World(torch.device("cpu"), int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))
    world.settle(max(usable_cores() // world.size, 1))
    run = prepared(Job.load(job_file))
    ready = list(local_loader(run, world)(range(1, run.steps + 1)))
    Trainer(run, world, lambda line: None).fit(lambda steps: ready)
    torch.distributed.destroy_process_group()


def waiting(job: Job) -> dict[str, float]:
    """A line's wait is that of the worker that waited longest."""
    stand_in = {"task": "benchmarks.waiting:StandInTask", "model.name": str(tiny_encoder(Path(job.storage)))}
    job = job.replace({**stand_in, "train.max_steps": 500, "train.batch_size": 32, "scaling.workers": 4})
    run_raytrain(job)
    lines = training_lines(job)
    waited, stepped = (statistics.mean(line[key] for line in lines) for key in ("reader_wait_seconds", "step_seconds"))
    return {"a step, ms": 1000 * stepped, "waiting, %": 100 * waited / stepped}


PARTS: dict[str, tuple[Callable[[Job], dict[str, float]], str]] = {
    "waiting": (waiting, "mit_restaurant"),
    "two-workers": (two_workers, "wnut17"),
}


def main(options: argparse.Namespace) -> None:
    for name in options.parts:
        (measure, data), rounds = PARTS[name], []
        for _ in range(options.rounds):
            with tempfile.TemporaryDirectory() as storage:
                files = {"train": options.data / data / "train.jsonl"}
                train = {"batch_size": 16, "encoder_lr": 1e-4, "head_lr": 5e-4}
                rounds.append(measure(Job(storage=storage, model={"name": MINILM}, data=files, train=train)))
        for figure in rounds[0]:
            print(f"{name}, {figure}: {spread(each[figure] for each in rounds)}", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--rank-of"]:
        train_under_torchrun(sys.argv[2])
    else:
        parser = command_line(__doc__)
        parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
        parser.add_argument("--rounds", type=int, default=3)
        main(parser.parse_args())
