"""Handing a run's lines to its trackers. Each has a thread, so one that fails or hangs costs only itself."""

import importlib.util
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from raytrain.errors import UserError
from raytrain.job import Job
from raytrain.reporting.mirror import mirrored
from raytrain.reporting.trackers.clients import CLIENTS, Client, Subject
from raytrain.storage.files import downloaded, read_json, write_json
from raytrain.storage.run_folder import FORMAT, RunFolder

_SECONDS_TO_FINISH = 60
_SECONDS_TO_UPLOAD = 1800
_NO_STEP = -1


def check_trackers_are_installed(job: Job) -> None:
    for name in ("wandb", "mlflow"):
        if getattr(job.track, name) and not importlib.util.find_spec(name):
            raise UserError(f"track.{name}: it is not installed; pip install 'raytrain[{name}]'")


class Tracking:
    """A trial is named by its number, and the run or the sweep itself by None."""

    def __init__(self, job: Job, folder: RunFolder, say: Callable[[str], None], *, is_sweep: bool) -> None:
        identities = _Identities(folder)
        self._job = job
        self._trackers = [
            _Tracker(name, job, folder, identities, say, is_sweep) for name in CLIENTS if getattr(job.track, name)
        ]
        self._seconds_to_finish = _SECONDS_TO_FINISH

    def begin_trial(self, trial: int, values: Mapping[str, Any]) -> None:
        self._each(lambda tracker: tracker.jobs.update({trial: self._job.replace(values)}))

    def see(self, line: Mapping[str, Any]) -> None:
        if "step" in line:
            self._each(lambda tracker: tracker.log(line.get("trial"), line["step"], _figures(line)))
        elif trial := line.get("ended"):
            summary = _numbers("result", {"score": trial["score"], "steps": trial["steps"]})
            self._each(lambda tracker: tracker.end(trial["number"], summary, finished=not trial["error"]))

    def conclude(self, result: Mapping[str, Any]) -> None:
        summary = _numbers("best", result["validation"] or {}) | _numbers("test", result["test"] or {})
        self._seconds_to_finish = _SECONDS_TO_UPLOAD if self._job.track.model else _SECONDS_TO_FINISH
        self._each(lambda tracker: tracker.end(None, summary, finished=True))

    def close(self) -> None:
        deadline = time.monotonic() + self._seconds_to_finish
        self._each(None)
        for tracker in self._trackers:
            tracker.wait(max(deadline - time.monotonic(), 0))

    def _each(self, work: "Callable[[_Tracker], None] | None") -> None:
        for tracker in self._trackers:
            tracker.queue.put(work)


def _figures(line: Mapping[str, Any]) -> dict[str, float]:
    if "validation" not in line:
        return _numbers("train", {name: line[name] for name in line if name not in ("step", "total_steps", "trial")})
    figures = _numbers("validation", line["validation"])
    for name, scores in line.get("validation_sets", {}).items():
        figures |= _numbers(f"validation_{name}", scores)
    return figures


def _numbers(section: str, values: Mapping[str, Any]) -> dict[str, float]:
    return {
        f"{section}/{name}": value for name, value in values.items() if type(value) in (int, float) and name != "rows"
    }


class _Identities:
    """`trackers.json`: what each tracker calls the run and its trials, so that a resumed one goes on there."""

    def __init__(self, folder: RunFolder) -> None:
        self._path = folder.trackers
        self._lock = threading.Lock()

    def get(self, tracker: str, trial: int | None) -> str | None:
        with self._lock:
            return self._read().get(f"{tracker}/{trial or 'run'}")

    def set(self, tracker: str, trial: int | None, identity: str) -> None:
        with self._lock:
            write_json(self._path, {"format": FORMAT, "runs": self._read() | {f"{tracker}/{trial or 'run'}": identity}})

    def _read(self) -> dict[str, str]:
        return dict(read_json(self._path)["runs"]) if self._path.exists() else {}


class _Tracker:
    def __init__(
        self,
        name: str,
        job: Job,
        folder: RunFolder,
        identities: _Identities,
        say: Callable[[str], None],
        is_sweep: bool,
    ) -> None:
        self.queue: SimpleQueue[Callable[[_Tracker], None] | None] = SimpleQueue()
        self.jobs: dict[int | None, Job] = {None: job}
        self._name, self._folder, self._identities, self._say, self._is_sweep = name, folder, identities, say, is_sweep
        self._clients: dict[int | None, Client] = {}
        self._last_steps: dict[tuple[int | None, bool], int] = {}
        self._thread = threading.Thread(target=self._serve, name=name, daemon=True)
        self._thread.start()

    def log(self, trial: int | None, step: int, figures: Mapping[str, float]) -> None:
        """A step that is trained again after a restart is sent once."""
        client, key = self._client(trial, step), (trial, "train/loss" in figures)
        if step > self._last_steps.get(key, client.last_step):
            self._last_steps[key] = step
            client.log(step, figures)

    def end(self, trial: int | None, summary: Mapping[str, float], *, finished: bool) -> None:
        client = self._client(trial, _NO_STEP)
        del self._clients[trial]
        sends = finished and trial is None and self.jobs[None].track.model and self._name != "tensorboard"
        with ExitStack() as stack:
            client.close(
                summary, stack.enter_context(downloaded(self._folder.model)) if sends else None, finished=finished
            )

    def wait(self, seconds: float) -> None:
        self._thread.join(seconds)
        if self._thread.is_alive():
            self._say(f"Warning: {self._name} does not answer, and may lack figures. metrics.jsonl has them all.")

    def _client(self, trial: int | None, step: int) -> Client:
        if trial not in self._clients:
            parent = self._client(None, _NO_STEP).identity if trial else None
            known = self._identities.get(self._name, trial)
            subject = Subject(self.jobs[trial], trial, step, self._files, known, parent, self._is_sweep)
            self._clients[trial] = client = CLIENTS[self._name](subject)
            if client.identity and not known:
                self._identities.set(self._name, trial, client.identity)
        return self._clients[trial]

    def _serve(self) -> None:
        try:
            with self._local_folder() as self._files:
                while work := self.queue.get():
                    work(self)
                for trial in list(self._clients):
                    self.end(trial, {}, finished=False)
        except Exception as error:  # noqa: BLE001 - it is told, and the run has no need of a tracker.
            traceback.print_exc()
            cause = str(error).strip().partition("\n")[0]
            self._say(f"Warning: {self._name} failed, and is left out from here on: {type(error).__name__}: {cause}")
            while self.queue.get():
                pass

    @contextmanager
    def _local_folder(self) -> Iterator[Path]:
        if self._name == "tensorboard":
            with mirrored(self._folder.tensorboard) as folder:
                yield folder
        else:  # An offline W&B run is synced from here later.
            yield self._folder.path if isinstance(self._folder.path, Path) else Path(tempfile.gettempdir())
