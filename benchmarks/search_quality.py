"""What a search model and a reranker score with raytrain's defaults, at the start, and with their library's recipe.

    python -m benchmarks.search_quality DATA [obliqa trecqa] [--sides raytrain start peer]

The recipe is the one in sentence-transformers' training overviews: one epoch of 16 rows a step, at 2e-5 with a tenth of
warm-up, and for embeddings batches without duplicates. raytrain scores all three on the test split. No side sees the
validation split, so each is scored after its last step.
"""

import argparse
from pathlib import Path
from typing import Any

import torch

import raytrain
from benchmarks._common import command_line
from benchmarks._search_peers import search_trainer
from benchmarks.defaults import result_of
from raytrain import Job
from raytrain.tasks.registry import TASKS

SETS = {"obliqa": "embedding", "trecqa": "reranking"}
SIDES = ("raytrain", "start", "peer")
_RECIPE = {"num_train_epochs": 1, "per_device_train_batch_size": 16, "learning_rate": 2e-5, "warmup_steps": 0.1}


def scores_of(side: str, job: Job) -> Any:
    if side == "raytrain":
        return result_of(job, torch.get_num_threads())["test"]
    model = job.model.name
    if side == "peer":
        trainer = search_trainer(job, **_RECIPE, **({"batch_sampler": "no_duplicates"} if job.data.corpus else {}))
        trainer.train()
        trainer.save_model(model := str(Path(job.storage, f"{job.name}-peer")))
    return raytrain.evaluate(model, job.data.test, overrides={"task": job.task, "data.corpus": job.data.corpus})


def main(options: argparse.Namespace) -> None:
    options.storage.mkdir(parents=True, exist_ok=True)
    for name in options.sets or SETS:
        files = {split: options.data / name / f"{split}.jsonl" for split in ("train", "test", "corpus")}
        data, task = {split: file for split, file in files.items() if file.exists()}, SETS[name]
        job = Job(name=name, storage=options.storage, task=task, model={"name": TASKS[task].model}, data=data)
        for side in options.sides:
            figures = {key: round(value, 4) for key, value in scores_of(side, job).items() if type(value) is float}
            print(f"{name}, {side}: {figures}", flush=True)


if __name__ == "__main__":
    parser = command_line(__doc__)
    parser.add_argument("sets", nargs="*", help=f"by default both of {', '.join(SETS)}")
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=SIDES)
    parser.add_argument("--storage", type=lambda given: Path(given).absolute(), default="runs/search")
    main(parser.parse_args())
