"""Peak memory of the fullest worker, from loading a model to testing its export, beside what `check` estimates.

    python -m benchmarks.large_model [--workers 4] [--strategies fsdp zero3] [--lora 16]

The model is a Llama of 374 M parameters, built from a config and stored in bf16, as published ones are. Memory is
the most that was ever resident, with the pages of mapped files, less what the worker held before it loaded the model.
"""

import argparse
import os
import shutil
import tempfile
from pathlib import Path

import torch
from torch import distributed, multiprocessing
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, logging

from benchmarks._common import prepared
from raytrain import Job
from raytrain.storage.files import read_json, write_json, write_json_lines
from raytrain.storage.run_folder import RunFolder
from raytrain.training.batches import local_loader
from raytrain.training.export import evaluate_export, export_model
from raytrain.training.loop import Trainer
from raytrain.training.memory import LIBRARY_BYTES, plan_memory
from raytrain.training.model_setup import adapt
from raytrain.training.world import World

_TOKENIZER = "distilbert/distilgpt2"
_ROW_TOKENS, _BATCH_SIZE = 32, 4


def save_model(folder: Path) -> None:
    tokenizer = AutoTokenizer.from_pretrained(_TOKENIZER)
    size = {"hidden_size": 1024, "intermediate_size": 3008, "num_hidden_layers": 24, "num_attention_heads": 16}
    config = LlamaConfig(vocab_size=len(tokenizer), tie_word_embeddings=True, **size)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def peak_bytes() -> int:
    [line] = [line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmHWM")]
    return int(line.split()[1]) * 1024


def work(rank: int, workers: int, job: Job) -> None:
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    distributed.init_process_group("gloo", f"file://{job.storage}/{job.name}.store", world_size=workers, rank=rank)
    world = World(torch.device("cpu"), rank, workers)
    world.settle(threads=max((os.cpu_count() or 1) // workers, 1), saves_memory=job.scaling.shards_weights)
    run = prepared(job)
    estimates = plan_memory(
        adapt(run.task.meta_model(run.labels), run.task),
        job,
        workers,
        _ROW_TOKENS * _BATCH_SIZE // workers,
        on_gpu=False,
        room=None,
    )
    idle, peaks = peak_bytes(), {}
    trainer = Trainer(run, world, lambda event: None)
    progress = trainer.fit(local_loader(run, world))
    peaks["training"] = peak_bytes() - idle
    trainer.release()
    Path("/proc/self/clear_refs").write_text("5")  # Starts the peak anew.
    export_model(run, world, progress, run.folder)
    result = evaluate_export(run, world, progress)
    peaks["export"] = peak_bytes() - idle
    everyone = world.gather(peaks)
    if world.leads:
        assert result["test"]
        figures = {phase: max(each[phase] for each in everyone) for phase in peaks}
        estimate = estimates["needed_bytes"][job.scaling.strategy] - LIBRARY_BYTES
        write_json(run.folder.result, figures | {"estimate": estimate, "loss": result["test"]["loss"]})
    distributed.destroy_process_group()


def measure(job: Job, strategy: str, workers: int) -> dict[str, float]:
    job = job.replace({"name": strategy, "scaling.strategy": strategy})
    prepared(job)
    multiprocessing.spawn(work, (workers, job), workers)
    figures: dict[str, float] = read_json(RunFolder.of(job).result)
    shutil.rmtree(Path(job.storage, job.name))
    return figures


def main(options: argparse.Namespace, folder: Path) -> None:
    save_model(folder / "model")
    texts = ({"text": f"{number}" + " word" * (_ROW_TOKENS - 2)} for number in range(_BATCH_SIZE))
    write_json_lines(rows := folder / "rows.jsonl", texts)
    job = Job(
        storage=folder,
        task="causal_lm",
        model={"name": folder / "model"},
        data={"train": rows, "test": rows},
        # A step follows a checkpoint, so that the one is taken while the other is written.
        train={"max_steps": 3, "save_every": 2, "batch_size": _BATCH_SIZE, "lora": {"rank": options.lora}},
    ).replace({"train.precision": "fp32"})
    print("| Strategy | Workers | Training, GB | Export and test, GB | Peak over `ddp`'s | Estimate, GB | Test loss |")
    print("|---" * 7 + "|")
    alone = None
    for strategy, workers in [("ddp", 1), *((each, options.workers) for each in options.strategies)]:
        figures = measure(job, strategy, workers)
        peak = max(figures["training"], figures["export"])
        alone = alone or peak
        print(
            f"| `{strategy}` | {workers} | {figures['training'] / 1e9:.2f} | {figures['export'] / 1e9:.2f} "
            f"| {peak / alone:.2f} | {figures['estimate'] / 1e9:.2f} | {figures['loss']:.4f} |",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--workers", type=int, default=4)
    parser.add_argument("--strategies", nargs="*", default=["fsdp", "zero3"])
    parser.add_argument("--lora", type=int, help="the rank, for a run with LoRA")
    with tempfile.TemporaryDirectory() as name:
        main(parser.parse_args(), Path(name))
