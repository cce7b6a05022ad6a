"""The best model in a given time: `raytrain tune` beside `Trainer.hyperparameter_search`, and beside a full grid.

    python -m benchmarks.timed_sweep DATA [--name banking77] [--minutes 10] [--seeds 0 1 2] [--grid]

All choose from the same three encoders on the validation split of a single-label set. The peer runs Optuna with its
default pruner, over the encoders, the usual rates and 1 to 5 epochs. It stops a trial when the time is up, and may
still choose that one. The grid trains each encoder for its default length at three rates, once.
"""

import argparse
import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks._common import command_line, prepared, run_raytrain
from benchmarks.defaults import result_of
from raytrain import Job
from raytrain.commands.choices import with_choices
from raytrain.storage.files import read_json_lines
from raytrain.storage.run_folder import RunFolder
from raytrain.tasks.sequence.classification_spec import CLASSIFICATION

_SPLITS = ("train", "validation", "test")


def peer_scores(job: Job, models: list[str], seconds: float) -> tuple[float, float]:
    """The best trial's accuracy on validation, and on the test rows. Testing is not part of its time."""
    rows = {split: read_json_lines(Path(getattr(job.data, split)[0])) for split in _SPLITS}
    labels = sorted({row["label"] for row in rows["train"]})
    tokenizers = {name: transformers.AutoTokenizer.from_pretrained(name) for name in models}
    current, best, deadline = {"name": models[0]}, {"score": -1.0}, time.monotonic() + seconds

    def model_init(trial: Any) -> Any:
        current["name"] = trial.suggest_categorical("encoder", models) if trial else models[0]
        return transformers.AutoModelForSequenceClassification.from_pretrained(current["name"], num_labels=len(labels))

    def space(trial: Any) -> dict[str, object]:
        rate = trial.suggest_float("learning_rate", 1e-5, 3e-4, log=True)
        return {"learning_rate": rate, "num_train_epochs": trial.suggest_int("num_train_epochs", 1, 5)}

    def collate(batch: list[dict[str, str]]) -> Any:
        texts = [row["text"] for row in batch]
        encoded = tokenizers[current["name"]](texts, padding=True, truncation=True, return_tensors="pt")
        return {**encoded, "labels": torch.tensor([labels.index(row["label"]) for row in batch])}

    class Deadline(transformers.TrainerCallback):
        def on_step_end(self, _: object, __: object, control: Any, **more: object) -> None:
            control.should_training_stop |= time.monotonic() >= deadline

        def on_evaluate(self, *_: object, metrics: dict[str, float], model: Any, **more: object) -> None:
            if metrics.get("eval_accuracy", -1) > best["score"]:
                best.update(score=metrics["eval_accuracy"], model=model, name=current["name"])
                best["weights"] = {name: each.clone() for name, each in model.state_dict().items()}

    def accuracy(found: Any) -> dict[str, float]:
        return {"accuracy": float((found.predictions.argmax(1) == found.label_ids).mean())}

    settings = {"per_device_train_batch_size": job.train.batch_size, "per_device_eval_batch_size": 128}
    settings |= {"eval_strategy": "epoch", "save_strategy": "no", "remove_unused_columns": False, "warmup_steps": 0.1}
    arguments = transformers.TrainingArguments(job.storage, seed=job.train.seed, disable_tqdm=True, **settings)
    parts = {"data_collator": collate, "compute_metrics": accuracy, "args": arguments}
    parts |= {"train_dataset": rows["train"], "eval_dataset": rows["validation"]}
    trainer = transformers.Trainer(model_init=model_init, callbacks=[Deadline()], **parts)
    trainer.hyperparameter_search(
        space, lambda scores: scores["eval_accuracy"], 10**6, "maximize", "optuna", timeout=seconds
    )
    current["name"] = best["name"]
    best["model"].load_state_dict(best["weights"])
    return best["score"], transformers.Trainer(best["model"], **parts).predict(rows["test"]).metrics["test_accuracy"]


def best_of_grid(job: Job, models: list[str]) -> dict[str, Any]:
    results = []
    for number, name in enumerate(models):
        own = job.replace({"model.name": name, "name": f"grid-{number}"})
        rate = with_choices("train", prepared(own)).job.train.encoder_lr
        for factor in (1 / 3, 1, 3):
            cell = own.replace({"train.encoder_lr": rate * factor, "name": f"grid-{number}-{factor:.1f}"})
            results.append(result_of(cell, torch.get_num_threads()))
    return max(results, key=lambda result: result["validation"]["accuracy"])


def main(options: argparse.Namespace) -> None:
    found = defaultdict[str, list[float]](list)
    with tempfile.TemporaryDirectory() as scratch:
        data = {split: options.data / options.name / f"{split}.jsonl" for split in _SPLITS}
        job = Job(task="classification", storage=options.storage or scratch, data=data)
        Path(job.storage).mkdir(parents=True, exist_ok=True)
        for seed in options.seeds:
            own = job.replace({"name": f"seed-{seed}", "train.seed": seed})
            sweep = own.replace({"model.name": options.models, "tune.minutes": options.minutes})
            found["raytrain, minutes of the whole command"].append(run_raytrain(sweep, "tune") / 60)
            result = RunFolder.of(sweep).read_result()
            found["raytrain, minutes by its clock"].append(result["minutes"])
            theirs = peer_scores(own, options.models, 60 * options.minutes)
            for split, score in zip(_SPLITS[1:], theirs, strict=True):
                found[f"raytrain, {split} accuracy"].append(result[split]["accuracy"])
                found[f"peer, {split} accuracy"].append(score)
        if options.grid:
            began, best = time.monotonic(), best_of_grid(job, options.models)
            found["grid, minutes"].append((time.monotonic() - began) / 60)
            found.update({f"grid, {split} accuracy": [best[split]["accuracy"]] for split in _SPLITS[1:]})
    for name, values in found.items():
        print(f"{name}: {statistics.mean(values):.3f} ({', '.join(f'{value:.3f}' for value in values)})")


if __name__ == "__main__":
    parser = command_line(__doc__)
    parser.add_argument("--name", default="banking77")
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--models", nargs="+", default=list(CLASSIFICATION.models_for_cpu))
    parser.add_argument("--grid", action="store_true", help="takes hours on a CPU")
    parser.add_argument("--storage", help="a folder in which to keep the runs")
    main(parser.parse_args())
