"""`raytrain predict` beside gliner2's `batch_extract` and transformers' `pipeline`, on the same export and cores.

    python -m benchmarks.predict_speed DATA

Each side is a whole command. Its rows/s leave out its start-up, which is the same command's time on a few rows.
It exits with 1 if a prediction differs from the peer's.
"""

import argparse
import json
import sys
import tempfile
from itertools import islice
from pathlib import Path
from typing import Any

from benchmarks._common import MINILM, command_line, run_python, run_raytrain, spread
from raytrain import Job
from raytrain.storage.files import read_json_lines, write_json_lines

# The model is trained briefly on the first set. The texts are taken from all of them, as far as is needed.
SETS = {"extraction": ["mit_restaurant", "snips"], "classification": ["banking77"]}
OURS = {"in process": [], "2 actors": ["scaling.workers=2"]}
_BATCH_SIZE, _FEW, _ROUNDING = 32, 32, 1e-3


def predict_with_peer(task: str, model: str, source: str, target: str) -> None:
    texts = [row["text"] for row in read_json_lines(Path(source))]
    if task == "extraction":
        from gliner2 import AutoExtractor, Schema

        schema = Schema.from_json(Path(model, "schema.json").read_text())
        options = {"include_confidence": True, "include_spans": True}
        answers = AutoExtractor.from_pretrained(model).batch_extract(texts, schema, _BATCH_SIZE, **options)
    else:
        from transformers import pipeline

        answers = [each["label"] for each in pipeline("text-classification", model)(texts, batch_size=_BATCH_SIZE)]
    write_json_lines(Path(target), [{"prediction": answer} for answer in answers])


def agrees(ours: Any, theirs: Any) -> bool:
    if isinstance(ours, dict) and isinstance(theirs, dict):
        return ours.keys() == theirs.keys() and all(agrees(ours[key], theirs[key]) for key in ours)
    if isinstance(ours, list) and isinstance(theirs, list):
        return len(ours) == len(theirs) and all(map(agrees, ours, theirs))
    return abs(ours - theirs) < _ROUNDING if isinstance(ours, float) else ours == theirs


def write_texts(sets: list[Path], rows: int, target: Path) -> None:
    records = (row for folder in sets for file in sorted(folder.glob("*.jsonl")) for row in read_json_lines(file))
    texts = [{"text": row.get("input") or row["text"]} for row in islice(records, rows)]
    assert len(texts) == rows, f"the sets have only {len(texts)} rows"
    write_json_lines(target, texts)


def compare(task: str, options: argparse.Namespace, storage: Path) -> int:
    """How many predictions differ."""
    sets, model = [options.data / name for name in SETS[task]], storage / "run" / "model"
    train = {"max_steps": 100, "batch_size": 16, "encoder_lr": 1e-4, "head_lr": 1e-3}
    run_raytrain(
        Job(storage=storage, task=task, model={"name": MINILM}, data={"train": sets[0] / "train.jsonl"}, train=train)
    )
    for name, rows in (("few", _FEW), ("all", options.rows)):
        write_texts(sets, rows, storage / f"{name}.jsonl")

    def run(side: str, rows: str) -> float:
        source, target = storage / f"{rows}.jsonl", storage / f"{side}.jsonl"
        if side == "peer":
            return run_python("-m", "benchmarks.predict_speed", "--peer", task, model, source, target)
        return run_python("-m", "raytrain", "predict", model, source, "--output", target, *OURS[side])

    rounds = [{side: (run(side, "few"), run(side, "all")) for side in ("peer", *OURS)} for _ in range(options.rounds)]
    expected, differing = read_json_lines(storage / "peer.jsonl"), 0
    for side in rounds[0]:
        pairs = zip(read_json_lines(storage / f"{side}.jsonl"), expected, strict=True)
        unlike = [(ours, theirs) for ours, theirs in pairs if not agrees(ours["prediction"], theirs["prediction"])]
        times = [(*each[side], *each["peer"]) for each in rounds]
        rates = spread(((options.rows - _FEW) / (whole - start) for start, whole, _, _ in times), ".0f")
        steady = spread((peer - peer_start) / (whole - start) for start, whole, peer_start, peer in times)
        overall = spread(peer / whole for _, whole, _, peer in times)
        print(f"{task}, {side}: {rates} rows/s; speed {steady}, with start-up {overall}; {len(unlike)} rows differ")
        print("".join(f"  {json.dumps(pair)}\n" for pair in unlike[:3]), end="", flush=True)
        differing += len(unlike)
    return differing


def main(options: argparse.Namespace) -> None:
    differing = 0
    for task in options.tasks:
        with tempfile.TemporaryDirectory() as storage:
            differing += compare(task, options, Path(storage))
    sys.exit(bool(differing))


if __name__ == "__main__":
    if sys.argv[1:2] == ["--peer"]:
        predict_with_peer(*sys.argv[2:])
    else:
        parser = command_line(__doc__)
        parser.add_argument("--tasks", nargs="+", choices=SETS, default=list(SETS))
        parser.add_argument("--rows", type=int, default=5000)
        parser.add_argument("--rounds", type=int, default=2)
        main(parser.parse_args())
