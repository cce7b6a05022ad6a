"""What one busy process beside a run costs its step.

    python -m benchmarks.busy_machine DATA

The run trains all-MiniLM-L6-v2 on `banking77` with every core, without Ray. The busy process is stopped and continued
in turns. The last line is for the same run with torch's threads left to spin.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil
from torch.optim.optimizer import register_optimizer_step_post_hook

from benchmarks._common import MINILM, command_line
from benchmarks._trainers import PROCESSES, Done, train_raytrain
from raytrain import Job
from raytrain.training import world

_TURNS, _SECONDS_PER_TURN = 6, 5


def step_seconds(job: Job, other: int, *, spins: bool) -> dict[bool, float]:
    """By whether the other process was busy. The first step is not counted."""
    if spins:
        world.spin_only_when_alone = lambda threads: None
    busy, turns, ended = psutil.Process(other), [list[float]()], list[float]()

    def after_update(*_: object) -> None:
        ended.append(time.perf_counter())
        turns[-1] += [ended[-1] - ended[-2]] if ended[1:] else []
        if sum(turns[-1]) > _SECONDS_PER_TURN:
            (busy.resume if len(turns) % 2 else busy.suspend)()
            if len(turns) == _TURNS:
                raise Done
            turns.append([])

    register_optimizer_step_post_hook(after_update)
    with suppress(Done):
        train_raytrain(job, [])
    seconds = defaultdict[bool, list[float]](list)
    for number, own in enumerate(turns):
        seconds[bool(number % 2)] += own
    return {is_busy: statistics.fmean(own) for is_busy, own in seconds.items()}


def main(options: argparse.Namespace, storage: Path) -> None:
    data = {"train": options.data / "banking77/train.jsonl"}
    job = Job(name="busy", storage=storage, task="classification", model={"name": MINILM}, data=data)
    job = job.replace({"classification.probe_first": False, "train.batch_size": 16})
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as child:
        psutil.Process(child.pid).suspend()
        try:
            for spins in (False, True):
                with ProcessPoolExecutor(1, PROCESSES) as process:
                    found = process.submit(step_seconds, job, child.pid, spins=spins).result()
                figures = (
                    f"{found[False]:.3f} s alone, {found[True]:.3f} s beside it, {found[True] / found[False]:.2f}x"
                )
                print(f"{'left to spin' if spins else 'raytrain'}: {figures}", flush=True)
        finally:
            child.kill()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(command_line(__doc__).parse_args(), Path(name))
