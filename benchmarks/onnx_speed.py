"""A classifier's ONNX exports through `raytrain.load`, beside transformers' `pipeline` on the original.

    python -m benchmarks.onnx_speed DATA

The model is all-MiniLM-L6-v2 after 100 steps on `banking77`. All sides are loaded in one process, and take turns on the
test texts. The pipeline is timed on them as they come, and sorted by length, which spares it most of its padding.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from transformers import pipeline

import raytrain
from benchmarks._common import MINILM, command_line, spread
from benchmarks.defaults import result_of
from raytrain import Job
from raytrain.storage.files import read_json_lines

_BATCH_SIZE, _SINGLE_ROWS = 32, 100
Side = Callable[[list[str]], list[str]]


def sides_of(run: Path) -> dict[str, Side]:
    peer = pipeline("text-classification", str(run / "model"))

    def as_they_come(texts: list[str]) -> list[str]:
        return [each["label"] for each in peer(texts, batch_size=_BATCH_SIZE)]

    def by_length(texts: list[str]) -> list[str]:
        found = dict(zip(ordered := sorted(texts, key=len), as_they_come(ordered), strict=True))
        return [found[text] for text in texts]

    def ours(folder: Path) -> Side:
        model = raytrain.load(folder)
        return lambda texts: [row["prediction"] for row in model(texts)]

    sides = {"pipeline": as_they_come, "pipeline, sorted": by_length, "raytrain": ours(run)}
    for weights in ("fp32", "int8"):
        exported = raytrain.export(run, folder := run.with_name(weights), int8=weights == "int8")
        print(f"{weights}: {exported}")
        sides[f"ONNX in {weights}"] = ours(folder)
    return sides


def timed(side: Side, texts: list[str]) -> tuple[float, list[str]]:
    began, found = time.perf_counter(), side(texts)
    return time.perf_counter() - began, found


def main(options: argparse.Namespace, storage: Path) -> None:
    files = {split: options.data / "banking77" / f"{split}.jsonl" for split in ("train", "validation")}
    job = Job(name="run", storage=storage, task="classification", model={"name": MINILM}, data=files)
    result_of(job.replace({"train.max_steps": 100}), torch.get_num_threads())
    sides, rows = sides_of(storage / "run"), read_json_lines(options.data / "banking77/test.jsonl")
    texts, many, one, answers = [row["text"] for row in rows], [], [], {}
    for _ in range(options.rounds):
        many.append({})
        one.append({})
        for name, side in sides.items():
            many[-1][name], answers[name] = timed(side, texts)
            one[-1][name] = statistics.median(timed(side, [text])[0] for text in texts[:_SINGLE_ROWS])
    for name, found in answers.items():
        right = statistics.fmean(label == row["label"] for label, row in zip(found, rows, strict=True))
        changed = statistics.fmean(map(str.__ne__, found, answers["pipeline"]))
        print(
            f"{name}: {spread((len(texts) / each[name] for each in many), '.0f')} rows/s, "
            f"speed {spread(each['pipeline'] / each[name] for each in many)}; "
            f"one row {spread((1e3 * each[name] for each in one), '.1f')} ms, "
            f"speed {spread(each['pipeline'] / each[name] for each in one)}; "
            f"accuracy {right:.4f}, {changed:.1%} changed"
        )


if __name__ == "__main__":
    parser = command_line(__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    with tempfile.TemporaryDirectory() as name:
        main(parser.parse_args(), Path(name))
