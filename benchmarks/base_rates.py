"""How far the default rates are below the best ones nearby, on encoders of base size.

    python -m benchmarks.base_rates DATA [--models NAME ...] [--rows 5] [--steps 120] [--seed 0]

From the defaults it moves the encoder's rate by factors of 3, for as long as that raises the validation accuracy, and
then the head's. The command can be stopped, and goes on from its storage.
"""

import argparse
import shutil
from pathlib import Path

import torch

from benchmarks._common import command_line, drawn, prepared
from benchmarks.defaults import result_of
from raytrain import Job
from raytrain.commands.choices import with_choices
from raytrain.job.rates import place_of, rate_at
from raytrain.storage.files import read_json_lines, write_json_lines
from raytrain.storage.run_folder import RunFolder

MODELS = ("distilbert/distilbert-base-uncased", "FacebookAI/roberta-base", "answerdotai/ModernBERT-base")
Cell = tuple[int, int]


def accuracy(job: Job, cell: Cell, threads: int) -> float:
    encoder, head = map(rate_at, cell)
    job = job.replace({"name": f"{job.name}-{encoder:g}-{head:g}", "train.encoder_lr": encoder, "train.head_lr": head})
    score = float(result_of(job, threads)["validation"]["accuracy"])
    shutil.rmtree(RunFolder.of(job).path, ignore_errors=True)  # Gigabytes, and the result lies beside it.
    print(f"{job.model.name}, encoder {encoder:g}, head {head:g}: {score:.3f}", flush=True)
    return score


def climb(job: Job, threads: int) -> None:
    train = with_choices("train", prepared(job)).job.train
    default = best = place_of(train.encoder_lr), place_of(train.head_lr)
    scores = {default: accuracy(job, default, threads)}
    for encoder, head in ((1, 0), (-1, 0), (0, 1), (0, -1)):
        while (cell := (best[0] + encoder, best[1] + head)) not in scores:
            scores[cell] = accuracy(job, cell, threads)
            best = max(scores, key=scores.__getitem__)
    print(f"{job.model.name}: the default is {100 * (scores[best] - scores[default]):.1f} points below the best")


def main(options: argparse.Namespace) -> None:
    options.storage.mkdir(parents=True, exist_ok=True)
    folder = options.data / options.name
    file = options.storage / f"{options.name}-{options.rows}-{options.seed}.jsonl"
    write_json_lines(file, drawn(read_json_lines(folder / "train.jsonl"), options.rows, options.seed))
    train = {"max_steps": options.steps, "eval_every": options.steps, "save_every": options.steps}
    for model in options.models:
        job = Job(
            name=f"{file.stem}-{Path(model).name}-{options.steps}",
            storage=options.storage,
            task="classification",
            model={"name": model},
            data={"train": file, "validation": folder / "validation.jsonl"},
            train=train | {"eval_at_start": False, "seed": options.seed},
        )
        climb(job, options.threads)


if __name__ == "__main__":
    parser = command_line(__doc__)
    parser.add_argument("--name", default="banking77")
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--rows", type=int, default=5, help="for each label")
    parser.add_argument("--steps", type=int, default=120)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--storage", type=lambda given: Path(given).absolute(), default="runs/base-rates")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    main(parser.parse_args())
