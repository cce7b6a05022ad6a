"""A small classifier that learns from few labels alone, or from a larger model's answers on the other texts.

    python -m benchmarks.teacher DATA [--rows 5]

The teacher is all-MiniLM-L6-v2, trained on so many rows of each label of `banking77`. It predicts the other
training texts, whose labels are not used. The student is a BERT of 2 layers and width 128.
All have default settings.
"""

import argparse
from pathlib import Path

import torch

import raytrain
from benchmarks._common import MINILM, command_line
from benchmarks.defaults import result_of
from benchmarks.few_shot import drawn
from benchmarks.pair_speed import TINY
from raytrain import Job
from raytrain.storage.files import read_json_lines, write_json_lines


def main(options: argparse.Namespace) -> None:
    files = {split: options.data / "banking77" / f"{split}.jsonl" for split in ("train", "validation", "test")}
    labelled = drawn(rows := read_json_lines(files["train"]), options.rows, 0)

    def train(name: str, model: str, own: list[dict[str, object]]) -> None:
        write_json_lines(file := options.storage / f"{name}.jsonl", own)
        job = Job(name=name, storage=options.storage, task="classification", data=files | {"train": file})
        result = result_of(job.replace({"model.name": model}), torch.get_num_threads())
        print(f"{name}, {len(own):,} rows: test accuracy {result['test']['accuracy']:.3f}", flush=True)

    train("teacher", MINILM, labelled)
    taught = raytrain.predict(
        options.storage / "teacher", [{"text": row["text"]} for row in rows if row not in labelled]
    )
    train("alone", TINY, labelled)
    train("from-probabilities", TINY, labelled + taught)
    train("from-answers", TINY, labelled + [{"text": row["text"], "label": row["prediction"]} for row in taught])


if __name__ == "__main__":
    parser = command_line(__doc__)
    parser.add_argument("--rows", type=int, default=5)
    parser.add_argument("--storage", type=lambda given: Path(given).absolute(), default="runs/teacher")
    main(parser.parse_args())
