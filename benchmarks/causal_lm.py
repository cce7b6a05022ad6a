"""A language model's training speed and peak memory beside TRL's `SFTTrainer`.

    python -m benchmarks.causal_lm DATA

Each side trains alone, in a process of its own, on the same file with the same batch size. Its first step is not timed.
Tokens are those of the rows, without padding. Memory is the process's peak, less what it held after its imports.
"""

import argparse
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

import torch
from datasets import Dataset
from trl import SFTConfig, SFTTrainer

from benchmarks._common import command_line
from benchmarks._trainers import PROCESSES, Side, measured, train_raytrain
from raytrain import Job
from raytrain.models.kernels import cpu_has_bf16
from raytrain.storage.files import read_json_lines, write_json_lines

SMOL, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"
_ROWS, _WORDS = 400, 60
_TASK = "raytrain.tasks.causal_lm.causal_lm_task"


def chats(data: Path) -> Iterator[dict[str, Any]]:
    """SmolLM2's template puts a system turn before each."""
    for row in read_json_lines(data / "multi30k_en_de" / "train.jsonl"):
        yield {
            "prompt": [{"role": "user", "content": f"Translate into German: {row['source']}"}],
            "completion": [{"role": "assistant", "content": row["target"]}],
        }


def texts(data: Path) -> Iterator[dict[str, Any]]:
    """Pieces of articles. They have no beginning in common, and every token is trained."""
    for row in read_json_lines(data / "wikigold_docs" / "train.jsonl"):
        words = row["input"].split()
        yield from ({"text": " ".join(words[start : start + _WORDS])} for start in range(0, len(words), _WORDS))


class Work(NamedTuple):
    model: str
    rows: Callable[[Path], Iterator[dict[str, Any]]]


WORK = {"chats": Work(SMOL, chats), "texts": Work(GPT2, texts)}


def train_trl(job: Job, tokens: list[int], **settings: Any) -> None:
    class Counting(SFTTrainer):
        def training_step(self, model: Any, inputs: dict[str, Any], *others: Any) -> Any:
            tokens.append(int(inputs.get("attention_mask", torch.ones_like(inputs["input_ids"])).sum()))
            return super().training_step(model, inputs, *others)

    settings |= {"per_device_train_batch_size": job.train.batch_size, "max_steps": job.train.max_steps}
    config = SFTConfig(Path(job.storage, "trl"), use_cpu=True, report_to="none", **settings)
    rows = Dataset.from_list(read_json_lines(Path(job.data.train[0])))
    Counting(job.model.name, config, train_dataset=rows).train()


_FAST = {"bf16": cpu_has_bf16(), "activation_checkpointing": False}
PEERS: dict[str, Side] = {
    "TRL, grouped": partial(train_trl, **_FAST, train_sampling_strategy="group_by_length"),
    "TRL, padding-free": partial(train_trl, **_FAST, padding_free=True, max_length=None),
}
"""TRL's defaults, bf16 on any CPU and checkpointing, are slower. `padding_free` packs a step's own rows."""


def main(options: argparse.Namespace, storage: Path) -> None:
    PROCESSES.set_forkserver_preload(["trl.trainer.sft_trainer", "raytrain.training.loop", _TASK])
    for title in options.work:
        work, found = WORK[title], {}
        rows = list(work.rows(options.data))
        write_json_lines(file := storage / f"{title}.jsonl", Random(0).sample(rows, min(_ROWS, len(rows))))
        train = {"batch_size": options.batch_size, "max_steps": 1 + options.steps}
        job = Job(storage=storage, task="causal_lm", model={"name": work.model}, data={"train": file}, train=train)
        for name, side in {"raytrain": train_raytrain, **PEERS}.items():
            found[name] = figures = measured(side, job)
            print(f"{title}: {name}: {figures[0]:.1f} tokens/s, {figures[1] >> 20} MiB", flush=True)
        fastest = max(PEERS, key=found.__getitem__)
        speed, memory = (ours / theirs for ours, theirs in zip(found["raytrain"], found[fastest], strict=True))
        print(f"  against {fastest}: speed {speed:.2f}, memory {memory:.2f}", flush=True)


if __name__ == "__main__":
    parser = command_line(__doc__)
    parser.add_argument("--work", nargs="+", choices=WORK, default=list(WORK))
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--batch-size", type=int, default=8, help="TRL's default")
    with tempfile.TemporaryDirectory() as name:
        main(parser.parse_args(), Path(name))
