"""Training speed and memory beside the peers' own trainers, on the same rows, model, batch, prompts and cores.

    python -m benchmarks.training_speed DATA

Each side runs its loop in a process of its own, collation included, and the sides take turns of one epoch.
raytrain's loop runs without Ray here; `benchmarks.overhead` measures what Ray adds. On a CPU that has bf16, each side
that can use it runs in both precisions. gliner2's trainer cannot.
"""

import argparse
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from itertools import count
from multiprocessing.connection import Connection
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

import psutil
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoConfig, AutoModel, AutoTokenizer

from benchmarks._common import MINILM, command_line, prepared, spread
from benchmarks._generated import DEBERTA_V3
from benchmarks.peers import train_gliner2, train_seq2seq, train_sequence, train_tagger
from raytrain import Job
from raytrain.models.kernels import cpu_has_bf16, linear
from raytrain.storage.files import read_json_lines, write_json_lines
from raytrain.training.batches import local_loader
from raytrain.training.loop import Trainer
from raytrain.training.model_setup import build_model
from raytrain.training.world import World, lone_world

Side = Callable[[Job, Path], None]
_XSMALL = {"hidden_size": 384, "num_hidden_layers": 12, "num_attention_heads": 6, "intermediate_size": 1536}
_WARM_TURNS = 1
_MOST_WORDS = 340
"""gliner2 fails on a row past the encoder's 512 positions."""


class Work(NamedTuple):
    data: str
    task: str
    model: str
    batch_size: int
    steps: int
    """Of a turn."""
    architecture: str = "span"


WORK = {
    "crossner_ai": Work("crossner_ai", "extraction", MINILM, 16, 6),
    "conll04": Work("conll04", "extraction", MINILM, 16, 6),
    "wnut17": Work("wnut17", "extraction", MINILM, 16, 8),
    "wnut17-deberta": Work("wnut17", "extraction", "deberta", 16, 4),
    "wnut17-tags": Work("wnut17", "token_classification", MINILM, 32, 6),
    "banking77": Work("banking77", "classification", MINILM, 32, 16),
    "stsb": Work("stsb", "regression", MINILM, 32, 16),
    "multi30k_en_de": Work("multi30k_en_de", "seq2seq", "google-t5/t5-small", 16, 6),
    "wikigold_docs": Work("wikigold_docs", "extraction", MINILM, 16, 2),
    "crossner_ai-boundary": Work("crossner_ai", "extraction", MINILM, 16, 6, "boundary"),
    "conll04-deberta-boundary": Work("conll04", "extraction", "deberta", 16, 4, "boundary"),
}


def _settings_of(trainer: Callable[..., None]) -> dict[str, Side]:
    grouped = partial(trainer, train_sampling_strategy="group_by_length")
    in_bf16 = {"Trainer, grouped, bf16": partial(grouped, bf16=True, use_cpu=True)} if cpu_has_bf16() else {}
    return {"Trainer": trainer, "Trainer, grouped": grouped, **in_bf16}


PEERS: dict[str, dict[str, Side]] = {
    "extraction": {"gliner2": partial(train_gliner2, renames=False)},
    "token_classification": _settings_of(train_tagger),
    "classification": _settings_of(train_sequence),
    "regression": _settings_of(train_sequence),
    "seq2seq": _settings_of(train_seq2seq),
}


def train_raytrain(job: Job, _: Path, *, precision: str = "auto") -> None:
    run = prepared(job.replace({"train.precision": precision}))
    world = lone_world(False, torch.get_num_threads())
    Trainer(run, world, lambda event: None).fit(local_loader(run, world))


def take_turns(side: Side, job: Job, steps: int, pipe: Connection) -> None:
    """Trains, and after each `steps` updates tells their seconds and the peak memory, and waits."""
    import gliner2.training.trainer  # noqa: F401  So that no side's memory counts its imports.
    from transformers import Seq2SeqTrainer  # noqa: F401

    with Path(job.storage, f"{job.name}.log").open("w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    idle, updates, began = psutil.Process().memory_info().rss, count(1), time.perf_counter()

    def after_update(*_: Any) -> None:
        nonlocal began
        if next(updates) % steps == 0:
            peak = int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024
            pipe.send((time.perf_counter() - began, peak - idle))
            pipe.recv()
            began = time.perf_counter()

    register_optimizer_step_post_hook(after_update)
    pipe.recv()
    side(job, Path(job.storage, job.name))


def race(sides: dict[str, Side], job: Job, steps: int, rounds: int) -> dict[str, list[tuple[float, int]]]:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["benchmarks.peers", "raytrain.training.loop", "gliner2.training.trainer"])
    pipes, processes = {}, []
    for name, side in sides.items():
        pipes[name], theirs = context.Pipe()
        processes.append(
            context.Process(target=take_turns, args=(side, job.replace({"name": _slug(name)}), steps, theirs))
        )
        processes[-1].start()
        theirs.close()
    turns: dict[str, list[tuple[float, int]]] = {name: [] for name in sides}
    try:
        for _ in range(_WARM_TURNS + rounds):
            for name, pipe in pipes.items():
                pipe.send(None)
                turns[name].append(pipe.recv())
    except EOFError:
        sys.exit(Path(job.storage, f"{_slug(name)}.log").read_text())
    finally:
        for process in processes:
            process.kill()
            process.join()
    return {name: own[_WARM_TURNS:] for name, own in turns.items()}


def _slug(name: str) -> str:
    return name.replace(", ", "-")


def job_for(work: Work, data: Path, storage: Path, rounds: int) -> Job:
    rows = storage / "rows.jsonl"
    fitting = [row for row in read_json_lines(data / work.data / "train.jsonl") if _words(row) <= _MOST_WORDS]
    write_json_lines(rows, Random(0).sample(fitting, work.steps * work.batch_size))
    model = save_deberta(storage / "deberta") if work.model == "deberta" else work.model
    values: dict[str, Any] = {"train.batch_size": work.batch_size, "train.encoder_lr": 1e-4}
    values["train.head_lr"] = 5e-4
    values |= {"train.epochs": _WARM_TURNS + rounds + 1, "train.save_every": 10**6}
    if work.task == "extraction":
        values |= {"extraction.like_gliner2": True, "extraction.architecture": work.architecture}
    if work.task == "seq2seq":
        values |= {"seq2seq.prefix": "translate English to German: ", "train.head_lr": 1e-4}
    values["classification.probe_first"] = False  # The peer's head reads only the first token.
    return Job(storage=storage, task=work.task, model={"name": model}, data={"train": rows}).replace(values)


def _words(row: dict[str, Any]) -> int:
    return len(row.get("input", "").split())


def save_deberta(folder: Path) -> str:
    """Of DeBERTa-v3-xsmall's size, but with MiniLM's tokenizer, and so with a quarter of the vocabulary."""
    tokenizer = AutoTokenizer.from_pretrained(MINILM)
    tokenizer.save_pretrained(folder)
    config = AutoConfig.for_model("deberta-v2", vocab_size=len(tokenizer), **_XSMALL, **DEBERTA_V3)
    AutoModel.from_config(config).save_pretrained(folder)
    return str(folder)


def useful_flops(job: Job, steps: int) -> int:
    """Of the matrix products in one turn's passes, counted without running them where that can be done."""
    run = prepared(job)
    # A boundary model's shapes depend on its scores.
    device = torch.device("cpu" if job.extraction.architecture == "boundary" else "meta")
    model = build_model(run.task, run.labels).to(device)
    with FlopCounterMode(display=False) as counter, torch.backends.mkldnn.flags(enabled=False):
        for batches in local_loader(run, World(torch.device("cpu")))(range(1, steps + 1)):
            for batch in batches:
                model(batch.to(device).inputs).backward()
    # A device pads its attention to the longest row, which is no useful work, so attention is left out.
    return sum(
        flops for kind, flops in counter.get_flop_counts()["Global"].items() if str(kind) in ("aten.mm", "aten.addmm")
    )


def matrix_rate(size: int = 2048) -> float:
    """FLOP/s of one large fp32 product, through the faster library."""
    left, right, times = torch.randn(size, size), torch.randn(size, size), []
    for product in (linear, torch.nn.functional.linear) * 8:
        began = time.perf_counter()
        product(left, right)
        times.append(time.perf_counter() - began)
    return 2 * size**3 / min(times)


def main(options: argparse.Namespace) -> None:
    limit = matrix_rate()
    print(f"The machine multiplies matrices at {limit / 1e9:.0f} GFLOP/s on {torch.get_num_threads()} threads")
    ours: dict[str, Side] = {"raytrain, fp32": partial(train_raytrain, precision="fp32")}
    ours |= {"raytrain, bf16": train_raytrain} if cpu_has_bf16() else {}
    for name in options.work:
        work = WORK[name]
        with tempfile.TemporaryDirectory() as storage:
            job = job_for(work, options.data, Path(storage), options.rounds)
            turns = race(PEERS[work.task] | ours, job, work.steps, options.rounds)
            flops = useful_flops(job, work.steps)
        seconds = {side: [each for each, _ in own] for side, own in turns.items()}
        rates = {side: work.steps * work.batch_size / statistics.median(own) for side, own in seconds.items()}
        print(
            f"{name}:", "; ".join(f"{side} {rates[side]:.1f} rows/s, {turns[side][-1][1] >> 20} MiB" for side in rates)
        )
        for side in ours:
            for peer in PEERS[work.task]:
                ratios = (theirs / own for theirs, own in zip(seconds[peer], seconds[side], strict=True))
                memory = turns[side][-1][1] / turns[peer][-1][1]
                print(f"  {side} against {peer}: speed {spread(ratios)}, memory {memory:.2f}")
        share = flops / statistics.median(seconds["raytrain, fp32"]) / limit
        print(f"  useful work in fp32: {share:.0%} of that rate", flush=True)


if __name__ == "__main__":
    parser = command_line(__doc__)
    parser.add_argument("--work", nargs="+", choices=WORK, default=list(WORK))
    parser.add_argument("--rounds", type=int, default=3)
    main(parser.parse_args())
