"""What the comparisons share: their arguments, running a whole command, and printing a spread."""

import argparse
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from random import Random
from typing import TYPE_CHECKING, Any

from raytrain import Job
from raytrain.storage.files import read_json_lines
from raytrain.storage.run_folder import RunFolder

if TYPE_CHECKING:
    from raytrain.training.run import Run

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
Rows = list[dict[str, str]]


def command_line(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=lambda given: Path(given).absolute(), help="the folder of data sets")
    return parser


def spread(values: Iterable[float], form: str = ".2f") -> str:
    values = sorted(values)
    return f"{statistics.median(values):{form}} ({values[0]:{form}} to {values[-1]:{form}})"


def drawn(rows: Rows, count: int, seed: int) -> Rows:
    """So many rows of each label."""
    by_label, random = defaultdict[str, Rows](list), Random(seed)
    for row in rows:
        by_label[row["label"]].append(row)
    return [row for label in sorted(by_label) for row in random.sample(by_label[label], count)]


def tiny_encoder(parent: Path) -> Path:
    """An untrained BERT of 2 layers and width 128, for timings in which the steps should weigh little."""
    from transformers import AutoModel, AutoTokenizer, BertConfig, set_seed

    set_seed(0)
    folder = parent / "tiny-encoder"
    config = BertConfig(hidden_size=128, num_hidden_layers=2, num_attention_heads=2, intermediate_size=512)
    AutoModel.from_config(config).save_pretrained(folder)
    AutoTokenizer.from_pretrained(MINILM).save_pretrained(folder)
    return folder


def write_job(job: Job) -> Path:
    path = Path(job.storage, f"{job.name}.yaml")
    path.write_text(job.to_yaml())
    return path


def prepared(job: Job) -> "Run":
    """Without Ray. It imports late, since some commands that are timed import this module."""
    from raytrain.commands.choices import prepared_run
    from raytrain.inference.locating import starting_model
    from raytrain.tasks.registry import create_task

    task, folder = create_task(job), RunFolder.of(job)
    task.model_folder = starting_model(job, task.model_folder)
    return prepared_run(task, folder)


def run_python(*arguments: object) -> float:
    """The seconds that it took. Its output is shown only if it fails."""
    began = time.perf_counter()
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    return time.perf_counter() - began


def run_raytrain(job: Job, command: str = "train") -> float:
    return run_python("-m", "raytrain", command, write_job(job))


def run_peer(job: Job) -> float:
    return run_python("-m", "benchmarks.peers", write_job(job), Path(job.storage, job.name))


def training_lines(job: Job) -> list[dict[str, Any]]:
    return [line for line in read_json_lines(RunFolder.of(job).metrics) if "step_seconds" in line]
