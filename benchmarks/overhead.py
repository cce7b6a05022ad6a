"""What Ray and start-up cost: a step on two workers, and the time to the first step.

python -m benchmarks.overhead DATA
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks._common import (
    MINILM,
    command_line,
    prepared,
    run_python,
    run_raytrain,
    spread,
    training_lines,
    write_job,
)
from raytrain import Job
from raytrain.storage.run_folder import RunFolder

_WARM_STEPS = 20


def two_workers(job: Job) -> dict[str, float]:
    job = job.replace({"train.max_steps": 80, "scaling.workers": 2})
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
    from raytrain.training.batches import feed_in_process
    from raytrain.training.loop import Trainer
    from raytrain.training.world import World

    torch.distributed.init_process_group("gloo")
    world = World(torch.device("cpu"), int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))
    world.settle(max(usable_cores() // world.size, 1))
    run = prepared(Job.load(job_file))
    ready = list(feed_in_process(run, world)(range(1, run.steps + 1)))
    Trainer(run, world, lambda line: None).fit(lambda steps: ready)
    torch.distributed.destroy_process_group()


def start_up(job: Job) -> dict[str, float]:
    """raytrain prepares the corpus and loads the model too. Its first step began that step's length before its line."""
    job, mark = job.replace({"train.max_steps": 12, "train.log_every": 12}), Path(job.storage, "reached")
    began = time.time()
    run_python("-m", "benchmarks.overhead", "--empty-trainer", mark)
    empty, began = mark.stat().st_mtime - began, time.time()
    run_raytrain(job)
    own = RunFolder.of(job).metrics.stat().st_mtime - 12 * training_lines(job)[0]["step_seconds"] - began
    return {"empty TorchTrainer, s": empty, "raytrain, s": own, "ratio": own / empty}


def run_empty_trainer(mark: str) -> None:
    """On the same embedded Ray, which has no dashboard to start."""
    import ray.train.torch

    from raytrain.cluster.session import connected

    def import_libraries() -> None:
        import gliner2.model  # noqa: F401  With it come torch and transformers.

    def on_worker() -> None:
        import_libraries()
        Path(mark).touch()

    import_libraries()
    with connected():
        settings = ray.train.RunConfig(storage_path=str(Path(mark).parent))
        ray.train.torch.TorchTrainer(on_worker, scaling_config=ray.train.ScalingConfig(), run_config=settings).fit()


PARTS: dict[str, tuple[Callable[[Job], dict[str, float]], str]] = {
    "start-up": (start_up, "conll04"),
    "two-workers": (two_workers, "wnut17"),
}


def main(options: argparse.Namespace) -> None:
    for name in options.parts:
        (measure, data), rounds = PARTS[name], []
        for _ in range(options.rounds):
            with tempfile.TemporaryDirectory() as storage:
                files = {"train": options.data / data / "train.jsonl"}
                train = {"batch_size": 16, "encoder_lr": 1e-4}
                rounds.append(measure(Job(storage=storage, model={"name": MINILM}, data=files, train=train)))
        for figure in rounds[0]:
            print(f"{name}, {figure}: {spread(each[figure] for each in rounds)}", flush=True)


if __name__ == "__main__":
    if child := {"--rank-of": train_under_torchrun, "--empty-trainer": run_empty_trainer}.get("".join(sys.argv[1:2])):
        child(sys.argv[2])
    else:
        parser = command_line(__doc__)
        parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
        parser.add_argument("--rounds", type=int, default=3)
        main(parser.parse_args())
