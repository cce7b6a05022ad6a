"""The waits of a command, beside those of the latest release.

    python -m benchmarks.against_release DATA

The release comes from this clone's history. The two sides take turns. A worker is killed on a cluster that was started
beforehand, as a user's own would be. The other commands start a Ray of their own.
"""

import argparse
import compileall
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from benchmarks._common import MINILM, command_line, spread, tiny_encoder
from raytrain.storage.files import read_json_lines
from tests.rigs.live_runs import placed
from tests.rigs.local_cluster import ROOT, local_cluster

_RELEASE = "098f4ee"
_RATES = "train.encoder_lr=1e-5", "train.head_lr=5e-4"


class Side:
    """The code in one folder, with empty storage."""

    def __init__(self, code: Path, storage: Path, data: Path) -> None:
        self.code, self.storage, self.data = code, storage, data
        self.folder, self.environment = storage / "run", dict(os.environ)

    @contextmanager
    def raytrain(self, *arguments: str) -> Iterator[subprocess.Popen[bytes]]:
        command = [sys.executable, "-m", "raytrain", *arguments, f"storage={self.storage}", "name=run"]
        variables = self.environment | {"PYTHONPATH": str(self.code)}
        with (
            (self.storage / "output").open("w") as output,
            subprocess.Popen(command, cwd=self.code, env=variables, stdout=output, stderr=output) as process,
        ):
            yield process
        if process.returncode:
            sys.exit((self.storage / "output").read_text())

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


def first_step(side: Side) -> float:
    job = f"model.name={MINILM}", f"data.train={side.data}/wnut17/train.jsonl", "train.batch_size=16", *_RATES
    began = time.monotonic()
    with side.raytrain("train", *job, "train.max_steps=3", "train.log_every=1") as process:
        logged = _wait_until(lambda: _steps(side.folder), process)
    return float(logged - began - _steps(side.folder)[0]["step_seconds"])


def killed_worker(side: Side) -> float:
    """From the kill of one of two workers to the second new step."""
    job = f"model.name={tiny_encoder(side.storage)}", f"data.train={ROOT}/jobs/example/validation.jsonl", *_RATES
    steps = "train.batch_size=8", "train.max_steps=60", "train.save_every=5", "train.log_every=1"
    with local_cluster(2, PYTHONPATH=str(side.code)) as cluster:
        side.environment = cluster.environment
        with side.raytrain("train", *job, *steps, "scaling.workers=2") as process:
            _wait_until(lambda: len(_steps(side.folder)) >= 30, process)
            pid, _ = placed(side.folder, "worker")[1]
            [worker] = [each for each in cluster.nodes[cluster.head].children(recursive=True) if each.pid == pid]
            worker.kill()
            killed, reached = time.monotonic(), len(_steps(side.folder))
            return _wait_until(lambda: len(_steps(side.folder)) >= reached + 2, process) - killed


def check(side: Side) -> float:
    """Of 10,000 extraction rows, with an empty cache."""
    rows = side.storage / "rows.jsonl"
    lines = (side.data / "mit_restaurant/train.jsonl").read_bytes().splitlines(keepends=True)
    rows.write_bytes(b"".join((lines * 2)[:10_000]))
    return side.seconds("check", f"model.name={MINILM}", f"data.train={rows}")


PARTS = {part.__name__: part for part in (first_step, killed_worker, check)}


def _measure(name: str, code: Path, data: Path) -> float:
    with tempfile.TemporaryDirectory() as storage:
        return PARTS[name](Side(code, Path(storage), data))


def main(options: argparse.Namespace, release: Path) -> None:
    archive = subprocess.run(["git", "archive", _RELEASE], cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout
    subprocess.run(["tar", "-x"], cwd=release, input=archive, check=True)
    sides = release, ROOT
    for code in sides:  # Or the side without bytecode would compile in every process.
        compileall.compile_dir(code / "raytrain", quiet=1)
    for name in options.parts:
        rounds = [[_measure(name, code, options.data) for code in sides] for _ in range(options.rounds)]
        old, new = zip(*rounds, strict=True)
        ratios = (now / before for before, now in rounds)
        print(f"{name}, s: release {spread(old, '.1f')}, now {spread(new, '.1f')}, ratio {spread(ratios)}", flush=True)


if __name__ == "__main__":
    parser = command_line(__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--rounds", type=int, default=2)
    with tempfile.TemporaryDirectory() as folder:
        main(parser.parse_args(), Path(folder))
