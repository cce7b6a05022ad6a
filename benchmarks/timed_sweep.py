"""The best model in a given time: `raytrain tune` beside `Trainer.hyperparameter_search`, and beside a full grid.

    python -m benchmarks.timed_sweep DATA [--sets NAME ...] [--rows 1000] [--minutes 2] [--sides raytrain peer grid]

All choose from the same three encoders on the validation split. The peer runs Optuna with its default pruner, over the
encoders, the usual rates and 1 to 5 epochs, on batches grouped by length. It stops a trial when the time is up, and may
still choose that one. The grid trains each encoder for its default length at three rates. It goes on from its storage.
"""

import argparse
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from random import Random
from typing import Any

import torch
import transformers

from benchmarks._common import command_line, prepared, run_raytrain
from benchmarks.defaults import result_of
from benchmarks.peers import classified_tokens, tagged_tokens
from raytrain import Job
from raytrain.commands.choices import with_choices
from raytrain.storage.files import read_json_lines, write_json_lines
from raytrain.storage.run_folder import RunFolder
from raytrain.tasks.sequence.classification_spec import CLASSIFICATION

SETS = {"banking77": "classification", "goemotions": "classification", "mit_restaurant": "token_classification"}
_METRICS = {"classification": "accuracy", "token_classification": "entity_f1"}
_SPLITS = ("train", "validation", "test")
Figures = dict[str, float]


def job_for(name: str, options: argparse.Namespace, storage: Path) -> Job:
    """Each split is cut to so many rows. Of a set with several labels a row, only the rows that have one are taken."""
    files = {split: storage / f"{name}-{options.rows}-{split}.jsonl" for split in _SPLITS}
    for split, file in files.items():
        rows = read_json_lines(options.data / name / f"{split}.jsonl")
        if isinstance(rows[0].get("label"), list):
            rows = [row | {"label": row["label"][0]} for row in rows if len(row["label"]) == 1]
        write_json_lines(file, Random(0).sample(rows, min(options.rows, len(rows))))
    return Job(task=SETS[name], storage=storage, data=files, train={"metric": _METRICS[SETS[name]]})


def ours(job: Job, options: argparse.Namespace) -> Figures:
    sweep = job.replace({"model.name": options.models, "tune.minutes": options.minutes})
    minutes = run_raytrain(sweep, "tune") / 60
    result = RunFolder.of(sweep).read_result()
    return _scores(result, job) | {"minutes by its clock": result["minutes"], "minutes in all": minutes}


def peer(job: Job, options: argparse.Namespace) -> Figures:
    """Testing is not part of its time."""
    job, tags = job.resolved(), job.task == "token_classification"
    encode = tagged_tokens if tags else classified_tokens
    kind = transformers.AutoModelForTokenClassification if tags else transformers.AutoModelForSequenceClassification
    collator = transformers.DataCollatorForTokenClassification if tags else transformers.DataCollatorWithPadding
    tokenizers = {name: transformers.AutoTokenizer.from_pretrained(name) for name in options.models}
    labels, _ = encode(job, tokenizers[options.models[0]])
    rows = {name: {split: encode(job, own, split)[1] for split in _SPLITS} for name, own in tokenizers.items()}
    current, best, deadline = {}, {"score": -1.0}, time.monotonic() + 60 * options.minutes

    def use(name: str) -> None:
        current["name"], trainer.data_collator = name, collator(tokenizers[name])
        trainer.train_dataset, trainer.eval_dataset = rows[name]["train"], rows[name]["validation"]

    def model_init(trial: Any) -> Any:
        if trial:
            use(trial.suggest_categorical("encoder", options.models))
        return kind.from_pretrained(current.get("name", options.models[0]), num_labels=len(labels))

    def space(trial: Any) -> dict[str, object]:
        rate = trial.suggest_float("learning_rate", 1e-5, 3e-4, log=True)
        return {"learning_rate": rate, "num_train_epochs": trial.suggest_int("num_train_epochs", 1, 5)}

    class Deadline(transformers.TrainerCallback):
        def on_step_end(self, _: object, __: object, control: Any, **more: object) -> None:
            control.should_training_stop |= time.monotonic() >= deadline

        def on_evaluate(self, *_: object, metrics: dict[str, float], model: Any, **more: object) -> None:
            if metrics.get("eval_score", -1) > best["score"]:
                best.update(score=metrics["eval_score"], model=model, name=current["name"])
                best["weights"] = {name: each.clone() for name, each in model.state_dict().items()}

    def score(found: Any) -> Figures:
        chosen, gold = found.predictions.argmax(-1), found.label_ids
        return {"score": _entity_f1(chosen, gold, labels) if tags else float((chosen == gold).mean())}

    settings = {"per_device_train_batch_size": job.train.batch_size, "per_device_eval_batch_size": 32}
    settings |= {"eval_strategy": "epoch", "save_strategy": "no", "warmup_steps": 0.1, "disable_tqdm": True}
    settings |= {"train_sampling_strategy": "group_by_length", "dataloader_pin_memory": False}
    parts = {"args": transformers.TrainingArguments(job.storage, seed=job.train.seed, **settings)}
    parts |= {"compute_metrics": score, "eval_dataset": rows[options.models[0]]["validation"]}
    trainer = transformers.Trainer(model_init=model_init, callbacks=[Deadline()], **parts)
    trainer.hyperparameter_search(
        space, lambda scores: scores["eval_score"], 10**6, "maximize", "optuna", timeout=60 * options.minutes
    )
    best["model"].load_state_dict(best["weights"])
    tester = transformers.Trainer(best["model"], data_collator=collator(tokenizers[best["name"]]), **parts)
    return {"validation": best["score"], "test": tester.predict(rows[best["name"]]["test"]).metrics["test_score"]}


def _entity_f1(chosen: Any, gold: Any, tags: list[str]) -> float:
    from seqeval.metrics import f1_score

    def named(rows: Any) -> list[list[str]]:
        return [[tags[each] for each in row[own >= 0]] for row, own in zip(rows, gold, strict=True)]

    return float(f1_score(named(gold), named(chosen)))


def grid(job: Job, options: argparse.Namespace) -> Figures:
    cells, began = [], time.process_time()
    for name in options.models:
        own = job.replace({"model.name": name, "name": f"{job.name}-{Path(name).name}"})
        rate = with_choices("train", prepared(own)).job.train.encoder_lr
        for factor in (1 / 3, 1, 3):
            cell = own.replace({"train.encoder_lr": rate * factor, "name": f"{own.name}-{factor:.1f}"})
            cells.append(_scores(result_of(cell, torch.get_num_threads()), job))
            shutil.rmtree(RunFolder.of(cell).path, ignore_errors=True)  # Its result lies beside it.
            print(f"  {cell.name}: {cells[-1]}", flush=True)
    return max(cells, key=lambda scores: scores["validation"]) | {"CPU minutes": (time.process_time() - began) / 60}


def _scores(result: Any, job: Job) -> Figures:
    return {split: result[split][job.train.metric] for split in _SPLITS[1:]}


SIDES: dict[str, Callable[[Job, argparse.Namespace], Figures]] = {"raytrain": ours, "peer": peer, "grid": grid}


def main(options: argparse.Namespace, storage: Path) -> None:
    storage.mkdir(parents=True, exist_ok=True)
    for name in options.sets:
        job = job_for(name, options, storage)
        for side in options.sides:
            seeded = ({"name": f"{name}-{options.rows}-{side}-{seed}", "train.seed": seed} for seed in options.seeds)
            found = [SIDES[side](job.replace(each), options) for each in seeded]
            for figure in found[0]:
                values = [each[figure] for each in found]
                each = ", ".join(f"{value:.3f}" for value in values)
                print(f"{name}, {side}, {figure}: {statistics.mean(values):.3f} ({each})", flush=True)


if __name__ == "__main__":
    parser = command_line(__doc__)
    parser.add_argument("--sets", nargs="+", choices=SETS, default=list(SETS))
    parser.add_argument("--rows", type=int, default=1000, help="of each split, at most")
    parser.add_argument("--minutes", type=float, default=2)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=list(SIDES))
    parser.add_argument("--models", nargs="+", default=list(CLASSIFICATION.models_for_cpu))
    parser.add_argument("--storage", type=Path, help="a folder in which to keep the runs")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        main(given, (given.storage or Path(scratch)).absolute())
