"""Steady-state rows/s of `raytrain train` beside gliner2's trainer, on the same rows, prompts and cores.

    python benchmarks/extraction_speed.py DATA/crossner_ai/train.jsonl

The sides take turns, each in a process of its own. raytrain's figure includes Ray and its collator.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from typing import Any

ENCODER_LR, HEAD_LR = 1e-4, 5e-4


def time_gliner2(options: argparse.Namespace, rows: Path, folder: Path) -> float:
    from gliner2 import ExtractorConfig, GLiNER2
    from gliner2.training.trainer import ExtractorTrainer, TrainingConfig
    from torch.optim.optimizer import register_optimizer_step_post_hook

    model = GLiNER2(ExtractorConfig(model_name=options.model))
    # It would rename the types in a fifth of the rows, which makes its prompts longer than raytrain's.
    model.processor.sampling_config.synthetic_entity_label_prob = 0.0
    config = TrainingConfig(
        output_dir=str(folder),
        max_steps=options.warmup + options.steps,
        batch_size=options.batch_size,
        encoder_lr=ENCODER_LR,
        task_lr=HEAD_LR,
        fp16=False,
        bf16=False,
        eval_strategy="no",
        logging_steps=10,
        num_workers=options.loader_workers,
        pin_memory=False,
    )
    ends: list[float] = []
    register_optimizer_step_post_hook(lambda *_: ends.append(time.perf_counter()))
    ExtractorTrainer(model, config).train(read_jsonl(rows))
    return options.batch_size * options.steps / (ends[-1] - ends[options.warmup - 1])


def time_raytrain(options: argparse.Namespace, rows: Path, folder: Path) -> float:
    import raytrain

    steps = options.warmup + options.steps
    train = {"max_steps": steps, "save_every": steps, "log_every": options.warmup, "batch_size": options.batch_size}
    train |= {"encoder_lr": ENCODER_LR, "head_lr": HEAD_LR}
    raytrain.train(raytrain.Job(storage=folder, model={"name": options.model}, data={"train": rows}, train=train))
    lines = read_jsonl(folder / "run" / "metrics.jsonl")
    seconds = sum((line["step"] - before["step"]) * line["step_seconds"] for before, line in pairwise(lines))
    return options.batch_size * options.steps / seconds


SIDES = {"gliner2": time_gliner2, "raytrain": time_raytrain}


def read_jsonl(path: Path) -> list[Any]:
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def run_side(options: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as name:
        lines = options.data.read_bytes().splitlines(keepends=True)
        # gliner2 drops an epoch's last, partial batch, so both sides get whole batches only.
        rows = Path(name, "rows.jsonl")
        rows.write_bytes(b"".join(lines[: len(lines) - len(lines) % options.batch_size]))
        print(SIDES[options.side](options, rows, Path(name)))


def compare(options: argparse.Namespace) -> None:
    ratios = []
    for round_number in range(1, options.rounds + 1):
        rates = {}
        for side in SIDES:
            done = subprocess.run([sys.executable, *sys.argv, "--side", side], capture_output=True, text=True)
            if done.returncode:
                sys.exit(done.stderr)
            rates[side] = float(done.stdout.split()[-1])
        ratios.append(rates["raytrain"] / rates["gliner2"])
        shown = ", ".join(f"{side} {rate:.1f} rows/s" for side, rate in rates.items())
        print(f"round {round_number}: {shown}: {ratios[-1]:.2f}x", flush=True)
    print(f"median {statistics.median(ratios):.2f}x (from {min(ratios):.2f} to {max(ratios):.2f})")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="training rows, as JSONL")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--warmup", type=int, default=12, help="steps left out of the timing")
    parser.add_argument("--steps", type=int, default=36, help="steps timed")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--loader-workers", type=int, default=0, help="gliner2's num_workers")
    parser.add_argument("--side", choices=SIDES, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    (run_side if arguments.side else compare)(arguments)
