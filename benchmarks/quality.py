"""Test scores of raytrain and of gliner2's trainer, at equal epochs, batch and rates.

    python -m benchmarks.quality DATA --storage runs/quality

Both put fresh heads on the same encoder, see only the training split, and are scored at their last step by
`raytrain evaluate`. Finished runs in the storage are kept, so the command can be stopped and run again.
"""

import argparse
import statistics
from pathlib import Path

import raytrain
from benchmarks._common import MINILM, command_line, run_peer, run_raytrain
from raytrain import Job
from raytrain.storage.files import read_json, remove, write_json

EPOCHS = {"conll04": 5, "mit_restaurant": 1, "wnut17": 2, "snips": 1}
SIDES = ("gliner2", "raytrain")


def scores_of(side: str, data: Path, seed: int, storage: Path) -> dict[str, float]:
    job = Job(
        name=f"{data.name}-{side}-{seed}",
        storage=storage,
        model={"name": MINILM},
        data={"train": data / "train.jsonl"},
        extraction={"architecture": "span"},
        train={"epochs": EPOCHS[data.name], "batch_size": 16, "encoder_lr": 1e-4, "head_lr": 5e-4, "seed": seed},
    )
    stored = storage / f"{job.name}.json"
    if not stored.exists():
        remove(storage / job.name)
        (run_raytrain if side == "raytrain" else run_peer)(job)
        write_json(stored, raytrain.evaluate(storage / job.name, data / "test.jsonl"))
    scores = read_json(stored)
    names = [name for name in scores if name.endswith("_f1") and "macro" not in name]
    return {name: scores[name] for name in names} | {"main": scores[scores["metric"]]}


def main(options: argparse.Namespace) -> None:
    options.storage.mkdir(parents=True, exist_ok=True)
    means: dict[str, list[float]] = {side: [] for side in options.sides}
    for name in options.sets:
        for side in options.sides:
            runs = [scores_of(side, options.data / name, seed, options.storage) for seed in options.seeds]
            means[side].append(statistics.mean(run.pop("main") for run in runs))
            for metric in runs[0]:
                print(f"{name}, {side}, {metric}:", ", ".join(f"{run[metric]:.3f}" for run in runs), flush=True)
    for side, scores in means.items():
        print(f"{side}: {statistics.mean(scores):.3f}, the mean over the sets of each one's main metric")


if __name__ == "__main__":
    parser = command_line(__doc__)
    parser.add_argument("--storage", type=lambda given: Path(given).absolute(), default="runs/quality")
    parser.add_argument("--sets", nargs="+", choices=EPOCHS, default=list(EPOCHS))
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=SIDES)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    main(parser.parse_args())
