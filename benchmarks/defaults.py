"""What the defaults score, and what each of them adds.

    python -m benchmarks.defaults DATA [CASE ...] [--seeds 0 1 2] [--without guided] [--set train.layer_decay=0.8]

Each run has default settings but for the epochs, and is trained as `raytrain train` would, but without Ray, on a
GPU if there is one.
`--without` switches a default off, `--set` tries other values, and `--model` takes another encoder. Choose by the
validation score. The command can be stopped, and goes on from the checkpoints in its storage.
"""

import argparse
import re
import statistics
from pathlib import Path
from typing import Any, NamedTuple

import torch

from benchmarks._common import MINILM, command_line, prepared
from raytrain import Job
from raytrain.commands.choices import with_choices
from raytrain.job.yaml_file import parse_override
from raytrain.storage.files import read_json, write_json
from raytrain.training.batches import local_loader
from raytrain.training.export import evaluate_export, export_model
from raytrain.training.loop import Trainer
from raytrain.training.world import lone_world


class Case(NamedTuple):
    data: str
    task: str
    epochs: int | None
    metrics: list[str]


CASES = {
    "banking77": Case("banking77", "classification", None, ["accuracy", "calibration_error"]),
    "goemotions": Case("goemotions", "classification", 3, ["macro_f1", "micro_f1"]),
    "snips": Case("snips", "extraction", 3, ["classification_f1", "structure_f1"]),
    "crossner_ai": Case("crossner_ai", "extraction", None, ["entity_f1"]),
    "crossner_ai-tags": Case("crossner_ai", "token_classification", None, ["entity_f1"]),
    "conll04": Case("conll04", "extraction", 30, ["relation_f1", "entity_f1"]),
    "mit_restaurant": Case("mit_restaurant", "extraction", 1, ["entity_f1"]),
    "wnut17": Case("wnut17", "extraction", 2, ["entity_f1"]),
    "wikigold_docs": Case("wikigold_docs", "extraction", None, ["entity_f1"]),
    "codah": Case("codah", "multiple_choice", None, ["accuracy"]),
}
SWITCHES: dict[str, dict[str, object]] = {
    "guided": {"extraction.guided": False},
    "boundary": {"extraction.architecture": "span"},
    "instances": {"extraction.relation_instances": 1},
    "probe": {"classification.probe_first": False},
    "threshold": {"model.threshold": 0.5},
    "steps": {"train.epochs": 3},
}


def job_of(name: str, seed: int, options: argparse.Namespace) -> Job:
    case, changes = CASES[name], (re.sub(r"[^\w.]+", "-", each) for each in options.set)
    job = Job(
        name="-".join([name, Path(options.model).name, *options.without, *changes, str(seed)]),
        storage=options.storage,
        task=case.task,
        model={"name": options.model},
        data={split: options.data / case.data / f"{split}.jsonl" for split in ("train", "validation", "test")},
        train={"seed": seed} | ({"epochs": case.epochs} if case.epochs else {}),
    )
    job = job.replace({key: value for each in options.without for key, value in SWITCHES[each].items()})
    return job.replace(dict(parse_override(each, Job) for each in options.set))


def result_of(job: Job, threads: int) -> Any:
    stored = Path(job.storage, f"{job.name}.json")
    if not stored.exists():
        run, world = with_choices("train", prepared(job)), lone_world(on_gpu=torch.cuda.is_available(), threads=threads)
        run.folder.begin("train", run.job, run.digests)
        trainer = Trainer(run, world, lambda event: None)
        trainer.fit(local_loader(run, world))
        trainer.release()
        export_model(run, world, trainer.progress, run.folder)
        write_json(stored, evaluate_export(run, world, trainer.progress))
    return read_json(stored)


def main(options: argparse.Namespace) -> None:
    options.storage.mkdir(parents=True, exist_ok=True)
    for name in options.cases or CASES:
        results = [result_of(job_of(name, seed, options), options.threads) for seed in options.seeds]
        for metric in CASES[name].metrics:
            for split in ("validation", "test"):
                scores = [result[split][metric] for result in results]
                each = ", ".join(f"{score:.3f}" for score in scores)
                print(f"{name}, {split} {metric}: {statistics.mean(scores):.3f} ({each})", flush=True)


if __name__ == "__main__":
    parser = command_line(__doc__)
    parser.add_argument("cases", nargs="*", help=f"by default all of {', '.join(CASES)}")
    parser.add_argument("--storage", type=lambda given: Path(given).absolute(), default="runs/defaults")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--model", default=MINILM)
    parser.add_argument("--without", nargs="+", choices=SWITCHES, default=[])
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE")
    main(parser.parse_args())
