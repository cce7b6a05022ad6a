"""All that a run writes while it trains. Only the leader writes, and checkpoints go out in the background."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from raytrain.storage.files import json_line, read_json_lines, remove_unfinished, write_bytes, write_json
from raytrain.storage.run_folder import RunFolder
from raytrain.training.checkpoint import Checkpoints, Progress
from raytrain.training.failures import explaining_full_disk
from raytrain.training.run import Run
from raytrain.training.strategies.strategy import State
from raytrain.training.warm_start import Keys
from raytrain.training.world import World

Report = Callable[[dict[str, Any]], None]
"""Is handed each line of the journal, and each `{"notice": text}` for the user."""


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

    def append(self, line: dict[str, Any]) -> None:
        if isinstance(self._path, Path):
            with self._path.open("ab") as file:
                file.write(json_line(line))
            return
        self._lines.append(json_line(line))
        if not self._sending or self._sending.done():  # A failure here shows in `flush`, before it can matter.
            self._sending = self._sender.submit(self._send)

    def flush(self) -> None:
        if not isinstance(self._path, Path):
            self._send()

    def _send(self) -> None:
        with self._one_at_a_time:
            write_bytes(self._path, b"".join(self._lines))


class Recorder:
    def __init__(self, run: Run, world: World, report: Report) -> None:
        self._run = run
        self._report = report
        self.checkpoints = Checkpoints(run.folder)
        if world.leads:
            remove_unfinished(run.folder.checkpoints)
            for warning in self.checkpoints.set_damaged_aside():
                report({"notice": warning})
        self.resumed: Progress = world.gather(self.checkpoints.latest() if world.leads else Progress())[0]
        self._journal = Journal(run.folder, self.resumed.step) if world.leads else None
        self._writer = ThreadPoolExecutor(1, "checkpoint")
        self._writing: Future[None] | None = None
        self._saved_at = time.monotonic()

    def log(self, line: dict[str, Any]) -> None:
        if self._journal:
            if self._writing and self._writing.done():
                self.wait()
            with explaining_full_disk(self._run.folder):
                self._journal.append(line)
            self._report(line)

    def note_warm_start(self, keys: Keys) -> None:
        if self._journal:
            write_json(file := self._run.folder.path / "warm_start.json", keys._asdict())
            counts = f"{len(keys.loaded)} keys loaded, {len(keys.missing)} missing, {len(keys.unused)} unused"
            self._report({"notice": f"Warm start from the prefix '{keys.prefix}': {counts}; see {file}"})

    @property
    def save_is_overdue(self) -> bool:
        minutes = self._run.job.train.save_minutes
        return bool(minutes and time.monotonic() - self._saved_at >= minutes * 60)

    def save(self, progress: Progress, state: State) -> None:
        """`state` must share no memory with the training."""
        self._saved_at = time.monotonic()
        if self._journal:
            self.wait()
            self._writing = self._writer.submit(self._write, self._journal, progress.model_copy(deep=True), state)

    def wait(self) -> None:
        """Until the last checkpoint is stored. Raises what went wrong with it."""
        writing, self._writing = self._writing, None
        if writing:
            writing.result()

    def _write(self, journal: Journal, progress: Progress, state: State) -> None:
        with explaining_full_disk(self._run.folder):
            journal.flush()
            self.checkpoints.save(progress, state, self._run.job.train.keep_last)
