"""What a run measures and writes while it trains. Checkpoints go out in the background."""

import math
import resource
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial
from pathlib import Path
from typing import TypeVar, cast

import numpy as np
import torch
from safetensors.torch import save_file
from torch import Tensor

from raytrain.errors import LeaseLost, StorageAway
from raytrain.events import Event, Listener, Notice, StartLoaded
from raytrain.results import Figures, Progress, Start
from raytrain.storage import outage
from raytrain.storage.checkpoints import Checkpoints, Checksums
from raytrain.storage.files import json_line, read_json_lines, remove_unfinished, write_bytes, write_json
from raytrain.storage.run_folder import RunFolder, write_record
from raytrain.tasks.contract import Batch
from raytrain.training.failures import Diverged, explaining_full_disk, name_rows
from raytrain.training.model_setup import Keys
from raytrain.training.run import Run
from raytrain.training.strategies.strategy import LEAST_LOSS_SCALE
from raytrain.training.tensors import State, write_part
from raytrain.training.world import World

_T = TypeVar("_T")
_LEAST_SECONDS_BETWEEN_SAVES = 60


class Meter:
    """Collects the figures of the steps since the last log line, without waiting for the device."""

    def __init__(self, run: Run, world: World, progress: Progress) -> None:
        self._run = run
        self._progress = progress
        self._world = world
        self.restart()

    def restart(self) -> None:
        self._began = time.perf_counter()
        self._waited = 0.0
        self._sizes = np.zeros(3, np.int64)
        self._losses: list[Tensor] = []
        self._norms: list[Tensor] = []

    def add(self, batches: Sequence[Batch], waited: float, loss: Tensor, norm: Tensor) -> None:
        self._waited += waited
        self._sizes += np.sum([(batch.rows, batch.tokens, batch.padding) for batch in batches], axis=0)
        self._losses.append(loss)
        self._norms.append(norm)

    def read(self, loss_scale: float | None) -> Figures:
        """Means over the steps since `restart`. If one of them diverged, all ranks raise."""
        progress, steps = self._progress, len(self._losses)
        losses = self._world.sum(torch.stack(self._losses)).tolist()
        norms = torch.stack(self._norms).tolist()
        seconds = time.perf_counter() - self._began
        progress.first_loss = progress.first_loss or losses[0]
        largest_loss = max(progress.first_loss, 1) * self._run.loss_growth_limit
        may_overflow = loss_scale is not None and loss_scale >= LEAST_LOSS_SCALE
        for number, (loss, norm) in enumerate(zip(losses, norms, strict=True), progress.step - steps + 1):
            if not math.isfinite(loss) or loss > largest_loss or not (math.isfinite(norm) or may_overflow):
                raise self._divergence(number, loss, norm, in_fp16=loss_scale is not None)
        applied = [norm for norm in norms if math.isfinite(norm)]
        own = self._sizes, self._waited, _peak_memory(self._world.device)
        sizes, waits, memories = zip(*self._world.gather(own), strict=True)
        rows, tokens, padding = np.sum(sizes, axis=0).tolist()
        progress.skipped_steps += steps - len(applied)
        figures = {
            "loss": sum(losses) / steps,
            "grad_norm": sum(applied) / len(applied) if applied else None,
            "step_seconds": seconds / steps,
            "reader_wait_seconds": max(waits) / steps,
            "rows_per_step": rows / steps,
            "rows_per_second": rows / seconds,
            "tokens_per_second": tokens / seconds,
            "padding_share": padding / (tokens + padding),
            **{name: max(memory[name] for memory in memories) for name in memories[0]},
            **({"loss_scale": loss_scale, "skipped_steps": progress.skipped_steps} if loss_scale else {}),
        }
        return cast(Figures, figures)

    def _divergence(self, step: int, loss: float, norm: float, *, in_fp16: bool) -> Diverged:
        return Diverged(
            f"training diverged at step {step}: the loss is {loss:.4g} and the gradient norm {norm:.4g}. "
            f"Try lower learning rates{', or bf16 or fp32 as train.precision' if in_fp16 else ''}.",
            name_rows(self._run, "train", self._run.plan.rows_of(step)),
        )


def _peak_memory(device: torch.device) -> dict[str, int]:
    if device.type == "cuda":
        return {
            "peak_allocated_bytes": torch.cuda.max_memory_allocated(device),
            "peak_reserved_bytes": torch.cuda.max_memory_reserved(device),
        }
    unit = 1 if sys.platform == "darwin" else 1024
    return {"peak_resident_bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit}


class Journal:
    """Lines that a resumed run will write again are dropped. Remote storage cannot append, so it is sent the whole."""

    def __init__(self, folder: RunFolder, resumed_step: int) -> None:
        self._path = folder.metrics
        kept = read_json_lines(self._path) if resumed_step else []
        self._lines = [json_line(line) for line in kept if line["step"] <= resumed_step]
        self._sender = ThreadPoolExecutor(1, "journal")
        self._sending: Future[None] | None = None
        self._one_at_a_time = threading.Lock()
        self._send()

    def append(self, line: Mapping[str, object]) -> None:
        if isinstance(self._path, Path):
            with self._path.open("ab") as file:
                file.write(json_line(line))
            return
        self._lines.append(json_line(line))
        if self._sending and not self._sending.done():
            return
        # Any other failure may pass. If not, it shows in `flush`, before it can matter.
        if self._sending and isinstance(lost := self._sending.exception(), LeaseLost | StorageAway):
            raise lost
        self._sending = self._sender.submit(self._send)

    def flush(self) -> None:
        if not isinstance(self._path, Path):
            self._send()

    def _send(self) -> None:
        with self._one_at_a_time:
            write_bytes(self._path, b"".join(self._lines))


class Recorder:
    """The leader writes, but for the parts of a sharded checkpoint."""

    def __init__(self, run: Run, world: World, report: Listener) -> None:
        self._run = run
        self.report: Listener = report if world.leads else lambda event: None
        self.checkpoints = Checkpoints(run.folder)
        if world.leads:
            remove_unfinished(run.folder.checkpoints)
            with explaining_full_disk(run.folder):  # Without them, a checkpoint's outputs would mean nothing.
                write_record(run.folder.labels, {"labels": run.labels})
            for warning in self.checkpoints.set_damaged_aside():
                report(Notice(warning))
            self.checkpoints.keep_only(*self.checkpoints.steps())  # Not what a kill left half written.
        self.resumed: Progress = world.gather(self.checkpoints.latest() if world.leads else Progress())[0]
        self._shards = run.job.scaling.shards_weights
        self._writers = world.background if self._shards else World(world.device)
        self._journal = Journal(run.folder, self.resumed.step) if world.leads else None
        self._writer = ThreadPoolExecutor(1, "checkpoint")
        self._writings: deque[Future[None]] = deque()
        self._queued: dict[int, tuple[Progress, State]] = {}
        self._queue_lock = threading.Lock()
        self._saved_at = time.monotonic()
        self._save_seconds: float | None = None

    def log(self, line: Mapping[str, object], event: Event) -> None:
        if self._journal:
            while self._writings and self._writings[0].done():
                self._writings.popleft().result()
            with explaining_full_disk(self._run.folder):
                self._journal.append(line)
            self.report(event)

    def note_start(self, start: Start) -> None:
        if self._journal:
            write_record(self._run.folder.start, start)
            self.report(StartLoaded(start))

    def note_warm_start(self, keys: Keys) -> None:
        if self._journal:
            write_json(file := self._run.folder.path / "warm_start.json", keys._asdict())
            counts = f"{len(keys.loaded)} keys loaded, {len(keys.missing)} missing, {len(keys.unused)} unused"
            self.report(Notice(f"Warm start from the prefix '{keys.prefix}': {counts}; see {file}"))

    def save_is_due(self, step: int) -> bool:
        """By the clock. A cheap checkpoint is taken often, but only where a line is logged anyway."""
        train, seconds = self._run.job.train, time.monotonic() - self._saved_at
        if not train.save_minutes:
            return False
        is_cheap = seconds >= _LEAST_SECONDS_BETWEEN_SAVES and (self._save_seconds or 0) < seconds * train.save_share
        return seconds >= train.save_minutes * 60 or (is_cheap and self._run.is_due(step, train.log_every))

    def save(self, progress: Progress, copy_state: Callable[[], State]) -> None:
        """All ranks call this together. While the storage is away, the best and the latest wait in memory."""
        self._saved_at = time.monotonic()
        # First, so that one copy is in memory. Sharded ranks wait out an outage too: all must write the same steps.
        while self._writings and (self._shards or not outage.is_under_way()):
            if wait([self._writings[0]], timeout=0.5).done:
                self._writings.popleft().result()
        began = time.monotonic()
        state, copying = copy_state(), time.monotonic() - began
        if not (self._journal or self._shards):
            return
        with self._queue_lock:
            self._queued = {step: each for step, each in self._queued.items() if step == progress.best_step}
            self._queued[progress.step] = progress.model_copy(deep=True), state
        self._writings.append(self._writer.submit(self._write_next, copying))

    def wait(self) -> None:
        """Until the last checkpoint is stored. Raises what went wrong with any."""
        while self._writings:
            self._writings.popleft().result()

    def _write_next(self, copying: float) -> None:
        with self._queue_lock:
            if not self._queued:
                return
            progress, state = self._queued.pop(min(self._queued))
        began = time.monotonic()
        parts = self._on_all_writers(partial(self._write_parts, progress.step, state))
        checksums = {name: checksum for own in parts for name, checksum in own.items()}
        # The others wait for this, or its pruning could take their next parts for leftovers.
        self._on_all_writers(partial(self._write_whole, progress, state, checksums))
        # The least, since an outage says nothing of the next save.
        self._save_seconds = min(self._save_seconds or math.inf, copying + time.monotonic() - began)

    def _write_parts(self, step: int, state: State) -> Checksums:
        checksums: Checksums = {}
        for kind, pieces in state.part.items():
            with self.checkpoints.saving_part(step, kind, self._writers.rank, checksums) as draft:
                write_part(pieces, draft)
        return checksums

    def _write_whole(self, progress: Progress, state: State, parts: Checksums) -> None:
        if self._journal:
            self._journal.flush()
            with self.checkpoints.saving(progress, self._run.job.train.keep_last, parts, state.base) as drafts:
                for kind, draft in drafts.items():
                    save_file(state.whole[kind], draft)

    def _on_all_writers(self, write: Callable[[], _T]) -> list[_T]:
        """If one fails, all raise its error, so that none is left waiting."""
        outcome: _T | Exception
        try:
            with explaining_full_disk(self._run.folder):
                outcome = write()
        except Exception as error:  # noqa: BLE001 - It is raised below.
            outcome = error
        outcomes = self._writers.gather(outcome)
        for each in (outcome, *outcomes):
            if isinstance(each, Exception):
                raise each
        return cast(list[_T], outcomes)
