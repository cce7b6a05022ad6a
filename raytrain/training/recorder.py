"""What a run writes while it trains. Checkpoints go out in the background."""

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial
from typing import TypeVar, cast

from safetensors.torch import save_file

from raytrain.events import CheckpointSaved, Event, Listener, Notice, StartLoaded
from raytrain.results import Progress, Start
from raytrain.storage import outage
from raytrain.storage.checkpoints import Checkpoints, Checksums
from raytrain.storage.files import remove_unfinished, write_json
from raytrain.storage.run_folder import write_record
from raytrain.training.failures import explaining_full_disk
from raytrain.training.journal import Journal
from raytrain.training.run import Run
from raytrain.training.tensors import State, write_part
from raytrain.training.warm_start import Keys
from raytrain.training.world import World

_T = TypeVar("_T")
_LEAST_SECONDS_BETWEEN_SAVES = 60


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
            self.report(CheckpointSaved(progress.step, str(self.checkpoints.path(progress.step))))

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
