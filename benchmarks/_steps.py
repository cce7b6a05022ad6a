"""Optimizer steps on batches that were collated beforehand, raytrain's and the peers', and the timing of them."""

import json
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from benchmarks._generated import Row
from raytrain.data.store import SplitReader
from raytrain.models.packing import map_tensors, move
from raytrain.tasks.contract import Batch
from raytrain.training.batches import local_loader
from raytrain.training.run import Run
from raytrain.training.strategies.strategy import Strategy
from raytrain.training.world import World

Step = Callable[[], object]

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_RATES = {"encoder": 1e-5, "head": 5e-4}
_WARM_ROUNDS = 2
_IGNORED = -100
_CLASSES = {
    "token_classification": "AutoModelForTokenClassification",
    "classification": "AutoModelForSequenceClassification",
    "regression": "AutoModelForSequenceClassification",
    "multiple_choice": "AutoModelForMultipleChoice",
    "seq2seq": "AutoModelForSeq2SeqLM",
    "causal_lm": "AutoModelForCausalLM",
}


def measure(steps: list[Step], rounds: int, device: torch.device, *, may_wait: bool = True) -> tuple[float, float]:
    """The median seconds a step, after the warm-up, and the peak GiB reserved."""
    seconds, on_gpu = [], device.type == "cuda"
    for number in range(-_WARM_ROUNDS, rounds):
        torch.get_device_module(device).synchronize()
        if on_gpu and number in (-_WARM_ROUNDS, 0):
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
        began = time.perf_counter()
        with _waits_forbidden(on_gpu and number >= 0 and not may_wait):
            for step in steps:
                step()
        torch.get_device_module(device).synchronize()
        seconds.append((time.perf_counter() - began) / len(steps))
    return statistics.median(seconds[_WARM_ROUNDS:]), torch.cuda.max_memory_reserved() / 2**30 if on_gpu else torch.nan


@contextmanager
def _waits_forbidden(forbidden: bool) -> Iterator[None]:
    """Anything that makes the host wait for the GPU raises."""
    if forbidden:
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        if forbidden:
            torch.cuda.set_sync_debug_mode("default")


def _pinned(inputs: Any, device: torch.device) -> Any:
    return map_tensors(inputs, Tensor.pin_memory) if device.type == "cuda" else inputs


def collated(run: Run, steps: int, device: torch.device) -> list[list[Batch]]:
    fed = local_loader(run, World(device))(range(1, steps + 1))
    return [[replace(batch, inputs=_pinned(batch.inputs, device)) for batch in batches] for batches in fed]


def backward(strategy: Strategy, batches: list[Batch], device: torch.device) -> Tensor:
    units, losses = sum(batch.loss_units for batch in batches), []
    for batch in batches:
        strategy.backward(loss := strategy.runner(batch.to(device).inputs) / units)
        losses.append(loss.detach())
    return torch.stack(losses).sum()


def own_steps(strategy: Strategy, steps: list[list[Batch]], device: torch.device) -> list[Step]:
    return [lambda batches=batches: (backward(strategy, batches, device), strategy.step(_RATES)) for batches in steps]


def _peer_steps(model: nn.Module, losses: list[Callable[[], Tensor]], precision: str) -> list[Step]:
    """What the trainers of both transformers and gliner2 do in a step."""
    trained = [each for each in model.train().parameters() if each.requires_grad]
    device, optimizer = trained[0].device, torch.optim.AdamW(trained, _RATES["encoder"], fused=True)
    scaler = torch.amp.GradScaler(device.type, init_scale=1, enabled=precision == "fp16")

    def step(compute_loss: Callable[[], Tensor]) -> None:
        with torch.autocast(device.type, DTYPES[precision], enabled=precision != "fp32"):
            loss = compute_loss()
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(trained, 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()

    return [partial(step, each) for each in losses]


def _rows_of_steps(run: Run, steps: int) -> list[list[Row]]:
    reader = SplitReader(run.corpus, "train")
    return [list(map(json.loads, reader.records(run.plan.rows_of(step)))) for step in range(1, steps + 1)]


class Gliner2Peer:
    """gliner2's model, on the rows of the run's first steps."""

    def __init__(self, run: Run, steps: int, device: torch.device) -> None:
        from gliner2 import AutoExtractor

        self._model = AutoExtractor.from_pretrained(run.job.model.name, use_flashdeberta=False).to(device)
        self._batches = []
        for rows in _rows_of_steps(run, steps):
            pairs = [(row["input"], row["output"]) for row in rows]
            batch = self._model.processor.collate_fn_inference(
                pairs, error_policy="raise", architecture=self._model.config.architecture, build_targets=True
            )
            self._batches.append(batch.pin_memory() if device.type == "cuda" else batch)

    def loss_and_gradients(self) -> tuple[float, dict[str, Tensor]]:
        loss = self._model.eval()(self._batches[0])["total_loss"] / len(self._batches[0])
        loss.backward()
        gradients = {name: each.grad.cpu() for name, each in self._model.named_parameters() if each.grad is not None}
        self._model.zero_grad()
        return loss.item(), gradients

    def steps(self, precision: str) -> list[Step]:
        losses = [lambda batch=batch: self._model(batch)["total_loss"] for batch in self._batches]
        return _peer_steps(self._model, losses, precision)


class TransformersPeer:
    """The run's export in transformers, with peft's adapters if the run had any, on generated rows that it pads."""

    def __init__(self, run: Run, steps: int, device: torch.device) -> None:
        job, self._device = run.job, device
        dtype = DTYPES[job.train.precision if job.train.lora.rank else "fp32"]
        self._model = getattr(transformers, _CLASSES[job.task]).from_pretrained(run.folder.model, dtype=dtype)
        if job.train.lora.rank:
            import peft

            config = peft.LoraConfig(r=job.train.lora.rank, target_modules="all-linear")
            self._model = peft.get_peft_model(self._model, config)
        self._model.to(device)
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(run.folder.model)
        self._batches = [_pinned(self._collate(job.task, rows), device) for rows in _rows_of_steps(run, steps)]

    def steps(self, precision: str) -> list[Step]:
        losses = [lambda batch=batch: self._model(**move(batch, self._device)).loss for batch in self._batches]
        return _peer_steps(self._model, losses, precision)

    def _encode(self, *texts: Sequence[str]) -> dict[str, Tensor]:
        return dict(self._tokenizer(*texts, padding=True, return_token_type_ids=False, return_tensors="pt"))

    def _collate(self, task: str, rows: list[Row]) -> dict[str, Tensor]:
        def column(name: str) -> list[Any]:
            return [row[name] for row in rows]

        if task == "classification":
            labels = [self._model.config.label2id[label] for label in column("label")]
            return self._encode(column("text")) | {"labels": torch.tensor(labels)}
        if task == "regression":
            return self._encode(column("text")) | {"labels": torch.tensor(column("label"), dtype=torch.float32)}
        if task == "multiple_choice":
            pairs = [(row["context"], f"{row['question']} {choice}") for row in rows for choice in row["choices"]]
            encoded = self._encode(*map(list, zip(*pairs, strict=True)))
            grouped = {name: each.unflatten(0, (len(rows), -1)) for name, each in encoded.items()}
            return grouped | {"labels": torch.tensor(column("label"))}
        if task == "token_classification":  # Which tag a word has does not bear on the time.
            encoded = self._encode(column("input"))
            return encoded | {"labels": torch.where(encoded["attention_mask"].bool(), 0, _IGNORED)}
        if task == "seq2seq":
            return self._encode(column("source")) | {"labels": _labels(self._encode(column("target")))}
        encoded = self._encode([row["prompt"] + row["completion"] + self._tokenizer.eos_token for row in rows])
        labels = _labels(encoded)
        for own, prompt in zip(labels, self._tokenizer(column("prompt"))["input_ids"], strict=True):
            own[: len(prompt)] = _IGNORED
        return encoded | {"labels": labels}


def _labels(encoded: dict[str, Tensor]) -> Tensor:
    return encoded["input_ids"].masked_fill(encoded["attention_mask"] == 0, _IGNORED)
