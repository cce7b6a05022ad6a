"""What a large corpus costs: preparing one file at two sizes, the plan of a billion rows, and a collator's rate.

    python -m benchmarks.large_corpus prepare DATA/banking77/train.jsonl
    python -m benchmarks.large_corpus plan
    python -m benchmarks.large_corpus collate DATA/mit_restaurant/train.jsonl

`prepare` repeats the rows of a classification set, each time with another number in its text. Each size has a process
and a Ray of its own. The heap is a process's anonymous resident memory, sampled ten times a second.
"""

import argparse
import json
import multiprocessing
import tempfile
import threading
import time
import tracemalloc
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch

from raytrain import Job
from raytrain.cluster.preparing import starmap_on_ray
from raytrain.cluster.session import connected
from raytrain.data.plan import Plan, Sampler
from raytrain.data.prepare import RANGE_BYTES, prepare
from raytrain.storage.run_folder import RunFolder
from raytrain.tasks.registry import create_task
from raytrain.training.batches import SplitCollator
from raytrain.training.run import Run
from raytrain.training.world import World

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
SIZES = (200_000, 2_000_000)


def watch_heaps(peaks: dict[str, int], done: threading.Event) -> None:
    driver = psutil.Process()
    while not done.wait(0.1):
        for process in [driver, *driver.children(recursive=True)]:
            with suppress(psutil.Error):
                if process == driver or "".join(process.cmdline()).startswith("ray::"):
                    memory, role = process.memory_info(), "driver" if process == driver else "worker"
                    peaks[role] = max(peaks[role], memory.rss - memory.shared)


def prepare_rows(source: Path, count: int) -> dict[str, Any]:
    rows = [json.loads(line) for line in source.read_bytes().splitlines()]
    with tempfile.TemporaryDirectory() as folder, connected():
        path = Path(folder, "train.jsonl")
        with path.open("w") as file:
            for number, row in enumerate(islice(cycle(rows), count)):
                print(json.dumps(row | {"text": f"{row['text']} {number}"}), file=file)
        job = Job(task="classification", storage=folder, model={"name": MODEL}, data={"train": path})
        task, cache = create_task(job), RunFolder.of(job).cache
        task.signature()
        peaks, done = defaultdict(int), threading.Event()
        threading.Thread(target=watch_heaps, args=(peaks, done), daemon=True).start()
        psutil.cpu_percent()
        start = time.monotonic()
        corpus = prepare(job, task, cache, starmap_on_ray)
        seconds, busy = time.monotonic() - start, psutil.cpu_percent()
        done.set()
        again = prepare(job, task, cache, starmap_on_ray)
        figures = {
            "rows": corpus.splits["train"].rows,
            "file_mb": path.stat().st_size / 1e6,
            "seconds": seconds,
            "cores_busy_percent": busy,
            **{f"{role}_heap_mb": peak / 1e6 for role, peak in peaks.items()},
            "cached_seconds": time.monotonic() - start - seconds,
            "cache_used": again.folder == corpus.folder,
        }
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        return figures | {"cache_used_after_change": prepare(job, task, cache).folder == corpus.folder}


def compare_sizes(source: Path) -> dict[str, Any]:
    runs = []
    for count in SIZES:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            runs.append(pool.submit(prepare_rows, source, count).result())
    small, large = runs
    return {
        "runs": runs,
        "ratios": {key: large[key] / small[key] for key in ("seconds", "driver_heap_mb", "worker_heap_mb")},
    }


def last_step(rows: int = 10**9, workers: int = 256, row_bytes: int = 200) -> dict[str, Any]:
    def find() -> int:
        plan = Plan([per_shard] * (rows // per_shard) + [rows % per_shard], batch_size=32 * workers, seed=0)
        ids = plan.rows_of(3 * plan.steps_per_epoch)
        shares = Sampler(workers, 8192).split(ids, np.random.default_rng(0).integers(10, 200, len(ids)))
        return sum(len(micro_batch) for share in shares for micro_batch in share)

    per_shard, start = RANGE_BYTES // row_bytes, time.monotonic()
    found, seconds = find(), time.monotonic() - start
    tracemalloc.start()
    find()
    return {
        "shards": rows // per_shard + 1,
        "rows": found,
        "seconds": seconds,
        "peak_mb": tracemalloc.get_traced_memory()[1] / 1e6,
    }


def collator_rate(source: Path) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as storage:
        job = Job(storage=storage, model={"name": MODEL}, data={"train": source})
        task, folder = create_task(job), RunFolder.of(job)
        run = Run(task, prepare(job, task, folder.cache), folder)
        collator, start = SplitCollator(run, "train", World(torch.device("cuda"))), time.process_time()
        batches = [batch for step in range(1, run.steps + 1) for batch in collator.collate_step(step)]
        seconds = time.process_time() - start
    return {
        f"{unit}_per_core_second": sum(getattr(each, unit) for each in batches) / seconds for unit in ("rows", "tokens")
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=["prepare", "plan", "collate"])
    parser.add_argument("source", type=Path, nargs="?")
    options = parser.parse_args()
    measure = {"prepare": compare_sizes, "collate": collator_rate}.get(options.part)
    print(json.dumps(measure(options.source) if measure else last_step(), indent=2))


if __name__ == "__main__":
    main()
