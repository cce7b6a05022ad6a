"""The waits of a command, beside those of the latest release.

    mkdir RELEASE && git archive 098f4ee | tar -x -C RELEASE
    python -m benchmarks.against_release DATA RELEASE

The two sides take turns, each on an embedded Ray of its own.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from typing import Any

import psutil

from benchmarks._common import MINILM, command_line, spread, tiny_encoder
from raytrain.storage.files import read_json, read_json_lines
from tests.rigs.live_runs import placed
from tests.rigs.local_cluster import ROOT

_RATES = "train.encoder_lr=1e-5", "train.head_lr=5e-4"
Figures = dict[str, Any]


class Side:
    """The code in one folder, with empty storage."""

    def __init__(self, code: Path, storage: Path, data: Path) -> None:
        self.code, self.storage, self.data = code, storage, data
        self.folder = storage / "run"

    @contextmanager
    def python(self, *arguments: object) -> Iterator[subprocess.Popen[bytes]]:
        with (self.storage / "output").open("w") as output:
            command, variables = [sys.executable, *map(str, arguments)], os.environ | {"PYTHONPATH": str(self.code)}
            with subprocess.Popen(command, cwd=self.code, env=variables, stdout=output, stderr=output) as process:
                yield process
        if process.returncode:
            sys.exit((self.storage / "output").read_text())

    def raytrain(self, *arguments: str) -> Any:
        return self.python("-m", "raytrain", *arguments, f"storage={self.storage}", "name=run")

    def seconds(self, *arguments: str) -> float:
        began = time.monotonic()
        with self.raytrain(*arguments):
            pass
        return time.monotonic() - began


def _steps(folder: Path) -> list[dict[str, Any]]:
    return [line for line in read_json_lines(folder / "metrics.jsonl") if "step_seconds" in line]


def _wait_until(happened: Callable[[], object], process: subprocess.Popen[bytes]) -> float:
    while not happened() and process.poll() is None:
        time.sleep(0.05)
    return time.monotonic()


def first_step(side: Side) -> Figures:
    job = f"model.name={MINILM}", f"data.train={side.data}/conll04/train.jsonl", "train.batch_size=16", *_RATES
    if side.code == ROOT:  # The release has only these heads.
        job += ("extraction.architecture=span",)
    began = time.monotonic()
    with side.raytrain("train", *job, "train.max_steps=3", "train.log_every=1") as process:
        logged = _wait_until(lambda: _steps(side.folder), process)
    return {"to the first step, s": logged - began - _steps(side.folder)[0]["step_seconds"]}


def _on_two_workers(side: Side) -> list[str]:
    files = [f"data.{split}={ROOT}/jobs/example/validation.jsonl" for split in ("train", "validation")]
    return [
        f"model.name={tiny_encoder(side.storage)}",
        *files,
        *_RATES,
        "scaling.workers=2",
        "train.batch_size=8",
        "train.log_every=1",
    ]


def killed_worker(side: Side) -> Figures:
    with side.raytrain("train", *_on_two_workers(side), "train.max_steps=60", "train.save_every=5") as process:
        _wait_until(lambda: len(_steps(side.folder)) >= 30, process)
        pid, _ = placed(side.folder, "worker")[1]
        [worker] = [child for child in psutil.Process(process.pid).children(recursive=True) if child.pid == pid]
        worker.kill()
        killed, reached = time.monotonic(), len(_steps(side.folder))
        again = _wait_until(lambda: len(_steps(side.folder)) >= reached + 2, process)
    return {"from a killed worker to a new step, s": again - killed}


def comparison(side: Side) -> Figures:
    """A lone trial passes every comparison. Its longest gap between two steps is at one, with the evaluation."""
    seen: dict[int, float] = {}
    search = "tune.trials=1", "tune.scheduler=asha"
    with side.raytrain("tune", *_on_two_workers(side), "train.max_steps=18", *search) as process:
        while process.poll() is None:
            for trial in side.folder.glob("trials/*"):
                seen.setdefault(len(_steps(trial)), time.monotonic())
            time.sleep(0.05)
    return {"a trial's pause, s": max(late - early for early, late in pairwise(list(seen.values())[1:]))}


def check(side: Side) -> Figures:
    rows = side.storage / "rows.jsonl"
    lines = (side.data / "mit_restaurant/train.jsonl").read_bytes().splitlines(keepends=True)
    rows.write_bytes(b"".join((lines * 2)[:10_000]))
    return {"check, s": side.seconds("check", f"model.name={MINILM}", f"data.train={rows}")}


def collator(side: Side) -> Figures:
    with side.python("-m", "benchmarks.large_corpus", "collate", side.data / "mit_restaurant/train.jsonl"):
        pass
    printed = (side.storage / "output").read_text()
    return {"rows collated a second": json.loads(printed[printed.rindex("{") :])["rows_per_core_second"]}


def demo(side: Side) -> Figures:
    seconds = side.seconds("train", "jobs/quickstart.yaml")
    return {"the demo, s": seconds, "its test F1": read_json(side.folder / "result.json")["test"]["entity_f1"]}


PARTS = {part.__name__: part for part in (first_step, killed_worker, comparison, check, collator, demo)}


def _measure(name: str, code: Path, data: Path) -> Figures:
    with tempfile.TemporaryDirectory() as storage:
        return PARTS[name](Side(code, Path(storage), data))


def main(options: argparse.Namespace) -> None:
    for name in options.parts:
        sides = options.release, ROOT
        rounds = [[_measure(name, code, options.data) for code in sides] for _ in range(options.rounds)]
        for figure in rounds[0][0]:
            old, new = zip(*((before[figure], now[figure]) for before, now in rounds), strict=True)
            ratios = (now / before for before, now in zip(old, new, strict=True))
            print(f"{figure}: release {spread(old, '.3f')}, now {spread(new, '.3f')}, ratio {spread(ratios)}")
        sys.stdout.flush()


if __name__ == "__main__":
    parser = command_line(__doc__)
    parser.add_argument("release", type=lambda given: Path(given).absolute(), help="a checkout of the release")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--rounds", type=int, default=1)
    main(parser.parse_args())
