"""Kills parts of a run at random moments, and checks that it ends bit for bit as an undisturbed one.

    python -m benchmarks.faults [--kills 20]

The runs have dropout on, and two workers on two nodes of a cluster on loopback. It exits with 1 if one differs.
"""

import argparse
import re
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path
from random import Random
from typing import Any

import psutil
from torch import distributed

from benchmarks._common import tiny_encoder
from benchmarks.local_cluster import ROOT, LocalCluster, local_cluster
from raytrain import Job
from raytrain.storage.files import read_json_lines
from raytrain.tasks.extraction.extraction_task import ExtractionTask

KINDS = ("worker", "collator", "node", "driver", "save")
NODE = {"num_cpus": 1, "resources": {"trainer": 1}}
STEPS_PER_KILL = 24
_PATIENCE_SECONDS = 400


class PacedTask(ExtractionTask):
    """Collates slowly. Otherwise the collators would be done, and gone, before one could be killed."""

    seconds = 0.1
    seconds_in_a_worker = 0.1
    quick_batches = 0
    """So many of a worker's own batches still take `seconds`."""

    def collator(self, labels: Any, *, training: bool) -> Any:
        collator = super().collator(labels, training=training)
        collate, made, in_a_worker = collator.collate, count(), distributed.is_initialized()

        def paced(*arguments: Any) -> Any:
            is_slowed = in_a_worker and next(made) >= self.quick_batches
            time.sleep(training * (self.seconds_in_a_worker if is_slowed else self.seconds))
            return collate(*arguments)

        collator.collate = paced
        return collator


class TimedTask(PacedTask):
    """Once a recovery has been timed, a worker slows down, or it would end the run before its collators are up."""

    seconds_in_a_worker, quick_batches = 4, 12


def make_job(storage: Path, model: str, kills: int) -> Job:
    rates = {"encoder_lr": 1e-5, "head_lr": 5e-4}  # Stated, so that a command and the bare loop train alike.
    return Job(
        storage=storage,
        task="benchmarks.faults:TimedTask",
        model={"name": model},
        data={"train": ROOT / "jobs/example/validation.jsonl"},
        train={"max_steps": STEPS_PER_KILL * (kills + 1), "batch_size": 8, "save_every": 7, "log_every": 1} | rates,
        extraction={"guided": False, "relation_instances": 1},  # So that the built-in task trains alike too.
        scaling={"device": "cpu", "workers": 2, "resources": {"CPU": 1, "trainer": 1}},
    )


def placed(folder: Path, role: str) -> dict[int, tuple[int, str]]:
    """The process and node of each rank's latest `worker`, or `a collator of worker`."""
    log = (folder / "train.log").read_text(errors="replace")
    found = re.findall(rf"pid=(\d+)[^)\n]*\)+\S* {role} (\d+) is on node (\w+)", log)
    return {int(rank): (int(pid), node) for pid, rank, node in found}


class LiveRun:
    """`raytrain train` on the cluster, with the means to harm it."""

    def __init__(self, cluster: LocalCluster, job: Job) -> None:
        self._cluster = cluster
        self.folder = Path(job.storage, job.name)
        self._job_file = self.folder.with_suffix(".yaml")
        self._job_file.parent.mkdir(parents=True, exist_ok=True)
        self._job_file.write_text(job.to_yaml())
        self.start()

    def start(self) -> None:
        with self.folder.with_suffix(".out").open("a") as output:
            self.driver = self._cluster.raytrain("train", str(self._job_file), stdout=output)

    @property
    def output(self) -> str:
        return self.folder.with_suffix(".out").read_text()

    def lines(self) -> list[dict[str, Any]]:
        return [line for line in read_json_lines(self.folder / "metrics.jsonl") if "loss" in line]

    def placed(self, role: str) -> dict[int, tuple[int, str]]:
        return placed(self.folder, role)

    def wait_until(self, happened: Callable[[], object], pause: float = 0.05) -> None:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while not happened():
            if self.driver.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"the run ended or hung:\n{self.output[-3000:]}")
            time.sleep(pause)

    def wait_for_step(self, step: int) -> None:
        self.wait_until(lambda: len(self.lines()) >= step)

    def wait_for_end(self) -> None:
        if self.driver.wait(_PATIENCE_SECONDS):
            raise RuntimeError(f"the run failed:\n{self.output[-3000:]}")

    def kill(self, kind: str, rank: int) -> None:
        if kind == "driver":
            self.driver.kill()
            self.driver.wait()
            self.start()
        elif kind == "node":
            self._cluster.kill_node(self.placed("worker")[rank][1])
            self._cluster.add_node(**NODE)
        elif kind == "save":
            leader = self._process("worker", 0)
            self.wait_until(lambda: self._caught_saving(leader), pause=0.001)
            leader.kill()
        else:
            self._process("worker" if kind == "worker" else "a collator of worker", rank).kill()

    def _process(self, role: str, rank: int) -> psutil.Process:
        """Looked for among this cluster's own processes, so that no other can be hit."""
        pid = self.placed(role)[rank][0]
        for node in self._cluster.nodes.values():
            for child in node.children(recursive=True):
                if child.pid == pid:
                    return child
        raise psutil.NoSuchProcess(pid)

    def _caught_saving(self, leader: psutil.Process) -> bool:
        def drafts() -> set[Path]:
            return set((self.folder / "checkpoints").glob("step-*/.unfinished-*"))

        if not (seen := {draft for draft in drafts() if _is_fresh(draft)}):
            return False
        leader.suspend()
        if seen & drafts():
            return True
        leader.resume()
        return False


def _is_fresh(draft: Path) -> bool:
    with suppress(FileNotFoundError):
        return time.time() - draft.stat().st_mtime < 1
    return False


def disturb(run: LiveRun, kinds: Sequence[str], random: Random) -> Iterator[tuple[str, float]]:
    """Yields the seconds from each kill until the run is past all that it had done, or had been sent, by then."""
    for number, kind in enumerate(kinds):
        run.wait_for_step(max(len(run.lines()), number * STEPS_PER_KILL) + random.randint(1, STEPS_PER_KILL // 3))
        time.sleep(random.random() * 0.2)
        rank = random.randrange(2)
        try:
            yield kind, _recovery_seconds(run, kind, rank)
        except psutil.NoSuchProcess:
            if kind != "collator":
                raise
            # It has run ahead to the last step, and left. A restart brings a new one.
            yield "worker", _recovery_seconds(run, "worker", rank)
            yield kind, _recovery_seconds(run, kind, rank)
    run.wait_for_end()


def _recovery_seconds(run: LiveRun, kind: str, rank: int) -> float:
    role = "a collator of worker" if kind == "collator" else "worker"
    run.wait_until(lambda: len(run.placed(role)) == 2)
    before, killed_at = run.placed(role)[rank], time.monotonic()
    run.kill(kind, rank)
    killed_at = time.monotonic() if kind == "save" else killed_at
    reached = len(run.lines())
    run.wait_until(lambda: run.placed(role)[rank] != before)
    run.wait_for_step(max(reached, len(run.lines())) + 1 if kind == "collator" else reached + 2)
    return time.monotonic() - killed_at


def differences(*runs: Path) -> list[str]:
    lines = (read_json_lines(run / "metrics.jsonl") for run in runs)
    steps, expected = ([(line["step"], line.get("loss")) for line in own] for own in lines)
    weights, reference = ((run / "model/model.safetensors").read_bytes() for run in runs)
    return ["the steps or losses in metrics.jsonl"] * (steps != expected) + ["the weights"] * (weights != reference)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=20, help="over two runs; a multiple of 10")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    random, seconds, failed = Random(options.seed), defaultdict(list), False
    kinds = KINDS * (options.kills // (2 * len(KINDS)))
    with tempfile.TemporaryDirectory() as storage, local_cluster() as cluster:
        for _ in range(2):
            cluster.add_node(**NODE)
        job = make_job(Path(storage), str(tiny_encoder(Path(storage))), len(kinds))
        undisturbed = LiveRun(cluster, job)
        undisturbed.wait_for_end()
        for number in range(2):
            run = LiveRun(cluster, job.replace({"name": f"run-{number}"}))
            for kind, taken in disturb(run, random.sample(kinds, len(kinds)), random):
                seconds[kind].append(taken)
                print(f"run {number}: {kind} killed, recovered in {taken:.0f} s", flush=True)
            different = differences(run.folder, undisturbed.folder)
            print(
                f"run {number}: " + (f"DIFFERS in {' and '.join(different)}" if different else "bit-identical"),
                flush=True,
            )
            failed |= bool(different)
    for kind in KINDS:
        print(f"{kind}: median {statistics.median(seconds[kind]):.0f} s, at most {max(seconds[kind]):.0f} s")
    sys.exit(failed)


if __name__ == "__main__":
    main()
