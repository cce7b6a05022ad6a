"""The steps of embedding, reranking and preference, beside the trainers of sentence-transformers and TRL.

    python -m benchmarks.pair_speed DATA [WORK ...]

Each side trains alone, for one epoch over the same rows. Its first step is not timed, and nor is DPO's pass of the
reference model, which both sides make beforehand. The peer takes bf16 if the CPU has it, and raytrain its default.
"""

import argparse
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

from benchmarks._common import MINILM, command_line
from benchmarks._search_peers import search_trainer
from benchmarks._trainers import PROCESSES, measured, train_raytrain
from raytrain import Job
from raytrain.models.kernels import cpu_has_bf16
from raytrain.storage.files import read_json_lines, write_json_lines

TINY, RERANKER = "google/bert_uncased_L-2_H-128_A-2", "cross-encoder/ms-marco-MiniLM-L6-v2"


def dpo_trainer(job: Job, *, bf16: bool) -> Any:
    from datasets import Dataset
    from trl import DPOConfig, DPOTrainer

    settings = {"per_device_train_batch_size": job.train.batch_size, "num_train_epochs": 1, "save_strategy": "no"}
    settings |= {"bf16": bf16, "activation_checkpointing": False, "precompute_ref_log_probs": True}
    config = DPOConfig(Path(job.storage, "trl"), use_cpu=True, report_to="none", **settings)
    rows = [
        {name: [{"role": "user" if name == "prompt" else "assistant", "content": text}] for name, text in row.items()}
        for row in read_json_lines(Path(job.data.train[0]))
    ]
    return DPOTrainer(job.model.name, args=config, train_dataset=Dataset.from_list(rows))


class Work(NamedTuple):
    task: str
    data: str
    model: str
    batch_size: int
    peer: Callable[..., Any]
    max_tokens: tuple[int, ...] = ()
    """raytrain also runs with each of these, to show what they do to its memory."""


_ONE_EPOCH = partial(search_trainer, num_train_epochs=1)
WORK = {
    "embedding": Work("embedding", "obliqa", MINILM, 32, _ONE_EPOCH),
    "embedding-512": Work("embedding", "obliqa", TINY, 512, partial(_ONE_EPOCH, cached_rows=32), (1024, 16384)),
    "reranking": Work("reranking", "trecqa", RERANKER, 32, _ONE_EPOCH),
    "preference": Work("preference", "polite_answers", "HuggingFaceTB/SmolLM2-135M-Instruct", 4, dpo_trainer),
}


def train_peer(make: Callable[[Job], Any], job: Job, rows: list[int]) -> None:
    whole, rest = divmod(len(read_json_lines(Path(job.data.train[0]))), job.train.batch_size)
    rows += [job.train.batch_size] * whole + [rest]
    make(job).train()


def drawn(work: Work, data: Path, steps: int) -> list[dict[str, Any]]:
    """A reranker's step takes at least one whole query."""
    rows, random = read_json_lines(data / work.data / "train.jsonl"), Random(0)
    if work.task == "reranking":
        queries = random.sample(sorted({row["query"] for row in rows}), steps)
        return [row for row in rows if row["query"] in queries]
    rows = [row for row in rows if "chosen" not in row or row["chosen"] != row["rejected"]]
    return random.sample(rows * -(-steps * work.batch_size // len(rows)), steps * work.batch_size)


def main(options: argparse.Namespace, storage: Path) -> None:
    PROCESSES.set_forkserver_preload(["benchmarks._search_peers", "benchmarks._trainers", "trl.trainer.dpo_trainer"])
    for title in options.work or WORK:
        work, steps = WORK[title], 1 + options.steps
        write_json_lines(file := storage / f"{title}.jsonl", drawn(work, options.data, steps))
        job = Job(name=title, storage=storage, task=work.task, model={"name": work.model}, data={"train": file})
        job = job.replace({"train.batch_size": work.batch_size, "model.max_length": 256})
        job = job.replace({"train.precision": "fp32"}) if options.fp32 else job
        ours = partial(train_raytrain, unit="rows")
        own = measured(ours, job.replace({"train.max_steps": steps}))
        theirs = measured(partial(train_peer, partial(work.peer, bf16=cpu_has_bf16() and not options.fp32)), job)
        for name, (speed, memory) in {"raytrain": own, "peer": theirs}.items():
            print(f"{title}: {name}: {speed:.2f} rows/s, {memory >> 20} MiB")
        print(f"  speed {own[0] / theirs[0]:.2f}, memory {own[1] / theirs[1]:.2f}", flush=True)
        for tokens in work.max_tokens:
            short = job.replace({"name": f"{title}-{tokens}", "train.max_steps": 2, "train.max_tokens": tokens})
            _, memory = measured(ours, short)
            print(f"  two steps with train.max_tokens={tokens}: {memory >> 20} MiB", flush=True)


if __name__ == "__main__":
    parser = command_line(__doc__)
    parser.add_argument("work", nargs="*", help=f"by default all of {', '.join(WORK)}")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--fp32", action="store_true", help="on both sides")
    with tempfile.TemporaryDirectory() as name:
        main(parser.parse_args(), Path(name))
