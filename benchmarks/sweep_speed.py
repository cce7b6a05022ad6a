"""The default sweep beside the peer's trainer run in full over a 4x4 grid of the usual rates.

    python -m benchmarks.sweep_speed DATA/mit_restaurant --rows 3200
    python -m benchmarks.sweep_speed DATA/banking77 --task classification --rows 6400

The sweep's time is that of the whole command. The grid runs in one process, and only its training is timed: its
models are scored afterwards, by raytrain's scorer on the same validation rows.
"""

import argparse
import statistics
import sys
import tempfile
import time
from contextlib import redirect_stdout
from itertools import product
from pathlib import Path

import numpy as np
import torch

from benchmarks._common import prepared, run_raytrain
from benchmarks.peers import PEERS
from raytrain import Job
from raytrain.reporting.trials import format_values
from raytrain.storage.files import read_json
from raytrain.storage.run_folder import RunFolder
from raytrain.training.evaluation import Validator
from raytrain.training.world import World

SPACE = {"train.encoder_lr": [1e-5, 1e-3], "train.head_lr": [2e-5, 5e-3]}


def run_grid(job: Job) -> tuple[float, float]:
    """The seconds of all 16 runs, and the best validation score."""
    run = prepared(job)
    validator, seconds, scores = Validator(run, World(torch.device("cpu"))), 0.0, []
    for rates in product(*(np.geomspace(*ends, 4).tolist() for ends in SPACE.values())):
        with tempfile.TemporaryDirectory() as model, redirect_stdout(sys.stderr):
            began = time.perf_counter()
            PEERS[job.task](job.replace(dict(zip(SPACE, rates, strict=True))), Path(model))
            seconds += time.perf_counter() - began
            validation = validator.score(run.task.build_model(run.labels, Path(model)))["validation"]
        scores.append(validation[run.selection_metric()])
        print(f"grid {rates[0]:.1e} {rates[1]:.1e}: {scores[-1]:.4f}, {seconds:.0f} s so far", flush=True)
    return seconds, max(scores)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="a folder with train.jsonl and validation.jsonl")
    parser.add_argument("--model", default="google/bert_uncased_L-2_H-128_A-2")
    parser.add_argument("--task", choices=["extraction", "classification"], default="extraction")
    parser.add_argument("--rows", type=int, help="train on the first this many")
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as storage:
        rows = Path(storage, "train.jsonl")
        rows.write_bytes(b"\n".join([*(options.data / rows.name).read_bytes().splitlines()[: options.rows], b""]))
        job = Job(
            storage=storage,
            task=options.task,
            model={"name": options.model},
            data={"train": rows, "validation": options.data.absolute() / "validation.jsonl"},
            train={"epochs": options.epochs, "batch_size": options.batch_size},
        )
        times, scores = [], []
        for seed in range(options.seeds):
            sweep = job.replace({"name": f"seed-{seed}", "train.seed": seed})
            seconds, result = run_raytrain(sweep, "tune"), read_json(RunFolder.of(sweep).result)
            times.append(seconds)
            scores.append(result["best"]["score"])
            found = f"{scores[-1]:.4f} with {format_values(result['best']['values'])}"
            print(f"sweep {seed}: {seconds:.0f} s, {result['cost_in_runs']:.1f} runs, {found}", flush=True)
        grid_seconds, grid_score = run_grid(job)
    seconds, score = statistics.median(times), statistics.median(scores)
    print(f"grid: {grid_seconds:.0f} s, {grid_score:.4f}. Median sweep: {seconds:.0f} s, {score:.4f}")
    print(f"{grid_seconds / seconds:.1f}x sooner, {100 * (score - grid_score):+.1f} points")


if __name__ == "__main__":
    main()
