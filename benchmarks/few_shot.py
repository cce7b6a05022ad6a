"""Classification from a few rows of each label, beside logistic regression on the frozen encoder, and SetFit.

    python -m benchmarks.few_shot DATA [--rows 5 10] [--seeds 0 1 2] [--setfit] [--set classification.probe_first=false]

The seed also draws the rows. Both raytrain and the regression choose on the whole validation split: a checkpoint, or
the penalty. raytrain runs with its defaults, without Ray. The command can be stopped, and goes on from its storage.
"""

import argparse
import json
import re
import statistics
import time
from collections import defaultdict
from pathlib import Path

import torch
from sentence_transformers import SentenceTransformer
from sklearn.linear_model import LogisticRegression

from benchmarks._common import MINILM, Rows, command_line, drawn
from benchmarks.defaults import result_of
from raytrain import Job
from raytrain.job.yaml_file import parse_override
from raytrain.storage.files import read_json_lines

_PENALTIES = (1, 10, 100, 1000)
_PAIRS_PER_ROW = 20
"""As in SetFit's paper. Its default, all pairs, is 9,000 steps at 5 rows a label."""


def column(rows: Rows, name: str) -> list[str]:
    return [row[name] for row in rows]


class Frozen:
    def __init__(self, model: str, validation: Rows, test: Rows) -> None:
        self._model = SentenceTransformer(model, device="cpu")
        self._validation, self._test = self._states(validation), self._states(test)

    def _states(self, rows: Rows) -> tuple[object, list[str]]:
        return self._model.encode(column(rows, "text"), normalize_embeddings=True), column(rows, "label")

    def accuracy(self, train: Rows) -> float:
        states = self._states(train)
        heads = [LogisticRegression(C=each, max_iter=1000).fit(*states) for each in _PENALTIES]
        return float(max(heads, key=lambda head: head.score(*self._validation)).score(*self._test))


def setfit_accuracy(model: str, train: Rows, test: Rows, seed: int, folder: Path) -> float:
    from datasets import Dataset
    from setfit import SetFitModel, Trainer, TrainingArguments

    arguments = TrainingArguments(
        str(folder), num_iterations=_PAIRS_PER_ROW, seed=seed, save_strategy="no", report_to="none"
    )
    trainer = Trainer(SetFitModel.from_pretrained(model), arguments, Dataset.from_list(train))
    trainer.train()
    found = trainer.model.predict(column(test, "text"))  # Its `evaluate` would fetch a script from the hub.
    return statistics.fmean(label == row["label"] for label, row in zip(found, test, strict=True))


def main(options: argparse.Namespace) -> None:
    torch.set_num_threads(options.threads)
    options.storage.mkdir(parents=True, exist_ok=True)
    files = {split: options.data / options.name / f"{split}.jsonl" for split in ("train", "validation", "test")}
    train, validation, test = map(read_json_lines, files.values())
    frozen = Frozen(options.model, validation, test)
    for count in options.rows:
        found = defaultdict[str, list[float]](list)
        for seed in options.seeds:
            rows, file = drawn(train, count, seed), options.storage / f"{options.name}-{count}-{seed}.jsonl"
            file.write_text("".join(json.dumps(row) + "\n" for row in rows))
            name = re.sub(r"[^\w.]+", "-", " ".join([file.stem, Path(options.model).name, *options.set]))
            job = Job(name=name, storage=options.storage, task="classification", data=files | {"train": file})
            job = job.replace({"model.name": options.model, "train.seed": seed})
            began = time.process_time()
            result = result_of(job.replace(dict(parse_override(each, Job) for each in options.set)), options.threads)
            found["raytrain, CPU seconds"].append(time.process_time() - began)
            found["raytrain, validation accuracy"].append(result["validation"]["accuracy"])
            found["raytrain, test accuracy"].append(result["test"]["accuracy"])
            found["raytrain, test calibration error"].append(result["test"]["calibration_error"])
            found["frozen, test accuracy"].append(frozen.accuracy(rows))
            if options.setfit:
                began = time.process_time()
                found["SetFit, test accuracy"].append(setfit_accuracy(options.model, rows, test, seed, options.storage))
                found["SetFit, CPU seconds"].append(time.process_time() - began)
        for name, values in found.items():
            each = ", ".join(f"{value:.3f}" for value in values)
            print(f"{count} rows a label, {name}: {statistics.mean(values):.3f} ({each})", flush=True)


if __name__ == "__main__":
    parser = command_line(__doc__)
    parser.add_argument("--name", default="banking77")
    parser.add_argument("--rows", nargs="+", type=int, default=[5, 10])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--model", default=MINILM)
    parser.add_argument("--setfit", action="store_true", help="needs pip install setfit")
    parser.add_argument("--storage", type=lambda given: Path(given).absolute(), default="runs/few-shot")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE")
    main(parser.parse_args())
