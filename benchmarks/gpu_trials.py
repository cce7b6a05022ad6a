"""Running one case of `gpu_check`: a small model against the CPU, or one of full size for its memory and speed."""

import gc
import json
import math
import os
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import torch
from torch import distributed
from transformers import logging

from benchmarks._common import prepared
from benchmarks._generated import Row, generate_rows, save_model
from benchmarks._steps import Gliner2Peer, TransformersPeer, collated, measure, own_steps
from benchmarks.gpu_cases import Case
from raytrain import Job
from raytrain.data.inputs import Line
from raytrain.events import Event, StepsTrained
from raytrain.inference.predictor import Predictor, open_trained
from raytrain.results import Progress
from raytrain.storage.files import read_json_lines
from raytrain.training.batches import local_loader
from raytrain.training.export import evaluate_export, export_model
from raytrain.training.loop import Trainer
from raytrain.training.memory import micro_batch_tokens, plan_memory
from raytrain.training.model_setup import adapt
from raytrain.training.run import Run
from raytrain.training.world import World, gpu_fault, lone_world

Figures = dict[str, str]
"""Cells of the table, by their column."""

_CPU = World(torch.device("cpu"))
_TOLERANCES = {"fp32": 5e-4, "bf16": 0.03, "fp16": 0.005}
"""Of a loss's relative error."""
_GRADIENT_SLACK = 5
"""A gradient's norm may be so many times further off than a loss."""
_STEPS, _INTERRUPTED_AT, _TESTED_ROWS = 6, 2, 8
_TIMED_STEPS, _TIMED_ROUNDS = 3, 5


def open_device(on_gpu: bool) -> tuple[World, str]:
    """With the device's name."""
    if on_gpu and not torch.cuda.is_available():
        raise RuntimeError("torch sees no GPU; --device cpu tries the script without one")
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    world = lone_world(on_gpu, torch.get_num_threads() if on_gpu else 1)
    return world, torch.cuda.get_device_name() if on_gpu else "CPU"


def still_works(world: World) -> bool:
    """After some errors, CUDA refuses all further work in a process."""
    return world.device.type == "cpu" or not gpu_fault(world.device)


def run_case(case: Case, world: World) -> tuple[Figures, str | None]:
    """The figures, and which of them is out of bounds, if one is. Any other failure raises."""
    gc.collect()
    with tempfile.TemporaryDirectory() as folder:
        job, rows = _job(case, Path(folder), full_size=case.measured and world.device.type == "cuda")
        with _process_group(job, world):
            return (_measure if case.measured else _compare)(case, job, rows, world)


def _job(case: Case, folder: Path, *, full_size: bool) -> tuple[Job, list[Row]]:
    batch_size, longest = (32, 128) if full_size else (4, 16)
    rows = generate_rows(case.task, _STEPS * batch_size, longest)
    splits = {"train": rows, "validation": rows[-_TESTED_ROWS:], "test": rows[:_TESTED_ROWS]}
    for split, own in splits.items():
        (folder / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in own), encoding="utf-8")
    model = case.family if case.family in ("transformer", "lstm") else str(folder / "model")
    if model != case.family:
        save_model(Path(model), case.family, case.task, full_size=full_size)
    job = Job(
        task=case.task,
        storage=folder / "runs",
        model={"name": model},
        data={split: folder / f"{split}.jsonl" for split in splits},
        train={
            "precision": case.precision,
            "max_steps": _STEPS,
            "batch_size": batch_size,
            "encoder_lr": 1e-4,
            "head_lr": 5e-4,
            "loss_scale": 2,  # So that no step overflows, and is skipped where the CPU takes it.
            "log_every": 1,
            "eval_at_start": False,
        },
    )
    return job.replace(case.values), splits["test"]


@contextmanager
def _process_group(job: Job, world: World) -> Iterator[None]:
    """FSDP needs one, even of one process."""
    if job.scaling.strategy == "ddp":
        yield
        return
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ[name] = "lo"
    backend = "nccl" if world.device.type == "cuda" else "gloo"
    distributed.init_process_group(backend, store=distributed.HashStore(), rank=0, world_size=1)
    try:
        yield
    finally:
        distributed.destroy_process_group()


def _compare(case: Case, job: Job, rows: list[Row], world: World) -> tuple[Figures, str | None]:
    """A run that is interrupted and resumed on the device, against an unbroken one in fp32 on the CPU."""
    job = job.replace({"model.dropout": 0.0})
    plain = {"name": "reference", "train.precision": "fp32", "train.half_weights": False, "scaling.strategy": "ddp"}
    reference, run = prepared(job.replace(plain)), prepared(job)
    expected_loss = _export_and_test(reference, _CPU, _train(reference, _CPU, first_step=1).progress)

    interrupted = Trainer(run, world, lambda event: None)
    with closing(interrupted.fit_in_stages(local_loader(run, world), [_INTERRUPTED_AT])) as stages:
        next(stages)
    interrupted.release()
    trainer = _train(run, world, first_step=_INTERRUPTED_AT + 1)
    trainer.release()
    loss = _export_and_test(run, world, trainer.progress)
    _predict(run, rows, world)

    errors = {
        "Loss": _largest_error(_curve(run, "loss"), _curve(reference, "loss")),
        "Gradient norm": _largest_error(_curve(run, "grad_norm"), _curve(reference, "grad_norm")),
        "Test loss": _largest_error([loss], [expected_loss]),
    }
    tolerance = case.loss_tolerance or _TOLERANCES[case.precision]
    limits = dict.fromkeys(errors, tolerance) | {"Gradient norm": tolerance * _GRADIENT_SLACK}
    faults = (f"{name} is over {limits[name]:g}" for name, error in errors.items() if not error <= limits[name])
    return {name: f"{error:.0e}" for name, error in errors.items()}, next(faults, None)


def _curve(run: Run, name: str) -> list[float | None]:
    return [line[name] for line in read_json_lines(run.folder.metrics) if "step_seconds" in line]


def _largest_error(found: list[float | None], expected: list[float | None]) -> float:
    """Relative. A step that overflowed has no gradient norm."""
    errors = [abs(own / other - 1) if own and other else math.inf for own, other in zip(found, expected, strict=True)]
    return torch.tensor(errors).max().item()  # Python's `max` may pass over a NaN.


def _measure(case: Case, job: Job, rows: list[Row], world: World) -> tuple[Figures, str | None]:
    """The peak is that of the training, the export, the test and the prediction."""
    run, device, on_gpu = prepared(job), world.device, world.device.type == "cuda"
    parameters, estimate = _estimate(run, world)
    if on_gpu:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    trainer = _train(run, world, first_step=1)
    in_training = _peaks() if on_gpu else []  # Now, since the timing resets them.
    seconds, _ = measure(
        own_steps(trainer.strategy, collated(run, _TIMED_STEPS, device), device), _TIMED_ROUNDS, device
    )
    trainer.release()
    _export_and_test(run, world, trainer.progress)
    _predict(run, rows, world)
    figures, fault = {"Parameters": f"{parameters / 1e6:,.1f}M", "Estimate GB": f"{estimate / 1e9:.2f}"}, None
    if on_gpu:
        peaks = list(map(max, in_training, _peaks()))
        names = "Allocated GB", "Reserved GB", "With context GB"
        figures |= {name: f"{peak / 1e9:.2f}" for name, peak in zip(names, peaks, strict=True)}
        error = peaks[-1] / estimate - 1
        figures["Over the estimate"] = f"{error:+.0%}"
        if case.memory_tolerance and abs(error) > case.memory_tolerance:
            fault = f"the peak is not within {case.memory_tolerance:.0%} of the estimate"

    name, kind = ("gliner2", Gliner2Peer) if case.task == "extraction" else ("transformers", TransformersPeer)
    gc.collect()
    peer_seconds, _ = measure(kind(run, _TIMED_STEPS, device).steps(case.precision), _TIMED_ROUNDS, device)
    figures |= {"raytrain ms": f"{seconds * 1000:.1f}", "Peer": f"{name}, peft" if job.train.lora.rank else name}
    return figures | {"Peer ms": f"{peer_seconds * 1000:.1f}", "Speed": f"{peer_seconds / seconds:.1f}x"}, fault


def _estimate(run: Run, world: World) -> tuple[int, int]:
    """The parameters, and the bytes that `check` says a worker needs. That command itself imports Ray."""
    model, job = adapt(run.task.meta_model(run.labels), run.task), run.job
    on_gpu = world.device.type == "cuda"
    plan = plan_memory(model, job, 1, micro_batch_tokens(run, 1, on_gpu=on_gpu), on_gpu=on_gpu, room=None)
    return sum(each.numel() for each in model.parameters()), plan["needed_bytes"][job.scaling.strategy]


def _peaks() -> list[int]:
    """Allocated, reserved, and reserved plus all on the GPU that is outside torch's allocator, as the estimate is."""
    free, total = torch.cuda.mem_get_info()
    context = total - free - torch.cuda.memory_reserved()
    reserved = torch.cuda.max_memory_reserved()
    return [torch.cuda.max_memory_allocated(), reserved, reserved + context]


def _train(run: Run, world: World, first_step: int) -> Trainer:
    events: list[Event] = []
    trainer = Trainer(run, world, events.append)
    trainer.fit(local_loader(run, world))
    steps = [event.line["step"] for event in events if isinstance(event, StepsTrained)]
    if steps != list(range(first_step, run.steps + 1)):
        raise AssertionError(f"it was to train from step {first_step}, and trained the steps {steps}")
    return trainer


def _export_and_test(run: Run, world: World, progress: Progress) -> float:
    export_model(run, world, progress, run.folder)
    loss = evaluate_export(run, world, progress)["test"]["loss"]
    if not math.isfinite(loss):
        raise AssertionError(f"the test loss is {loss}")
    return loss


def _predict(run: Run, rows: list[Row], world: World) -> None:
    gc.collect()  # The model of the test lies in reference cycles.
    predict = Predictor(open_trained(str(run.folder.model), {}), world.device)
    for answer in predict([Line("row", json.dumps(row).encode()) for row in rows]):
        if "prediction" not in answer:
            raise AssertionError(f"a row got no prediction: {answer}")
        json.dumps(answer, allow_nan=False)  # It raises if a score is not finite.
