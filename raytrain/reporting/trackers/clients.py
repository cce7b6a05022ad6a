"""One run in each tracker, through the tracker's own client."""

import re
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from raytrain.job import Job
from raytrain.keys import flatten

_MOST_PARAMETERS, _LONGEST_PARAMETER = 100, 500


class Subject(NamedTuple):
    """A run, a sweep, or one of a sweep's trials."""

    job: Job
    trial: int | None
    first_step: int
    folder: Path
    """For the tracker's local files."""
    known: str | None
    """What the tracker called it before a resume."""
    parent: str | None
    """What the tracker calls the sweep of a trial."""
    in_sweep: bool

    @property
    def name(self) -> str:
        return f"{self.job.name}-trial-{self.trial:03d}" if self.trial else self.job.name


class Client(ABC):
    identity = ""
    last_step = -1
    """The last step that the tracker has, and must not be sent again."""

    @abstractmethod
    def __init__(self, subject: Subject) -> None: ...

    @abstractmethod
    def log(self, step: int, figures: Mapping[str, float]) -> None: ...

    @abstractmethod
    def close(self, summary: Mapping[str, float], model: Path | None, *, finished: bool) -> None: ...


class TensorBoard(Client):
    def __init__(self, subject: Subject) -> None:
        from tensorboardX import SummaryWriter

        folder = subject.folder / f"trial-{subject.trial:03d}" if subject.trial else subject.folder
        # `purge_step` hides what a killed run logged after its last checkpoint.
        purge = {"purge_step": subject.first_step} if subject.first_step >= 0 else {}
        self._writer = SummaryWriter(str(folder), flush_secs=10, filename_suffix=f".{uuid.uuid4().hex[:8]}", **purge)
        self._writer.add_text("job", "    " + subject.job.to_yaml().replace("\n", "\n    "), max(subject.first_step, 0))
        self._step = 0

    def log(self, step: int, figures: Mapping[str, float]) -> None:
        for name, value in figures.items():
            self._writer.add_scalar(name, value, step)
        self._writer.flush()
        self._step = step

    def close(self, summary: Mapping[str, float], model: Path | None, *, finished: bool) -> None:
        self.log(self._step, summary)
        self._writer.close()


class WeightsAndBiases(Client):
    def __init__(self, subject: Subject) -> None:
        import wandb

        self.identity = subject.known or uuid.uuid4().hex[:12]
        self._run = wandb.init(
            project=subject.job.track.project,
            id=self.identity,
            resume="allow",
            name=subject.name,
            group=subject.job.name if subject.in_sweep else None,
            job_type="trial" if subject.trial else "sweep" if subject.in_sweep else "train",
            config=subject.job.model_dump(),
            dir=subject.folder,
            reinit="create_new",
            settings=wandb.Settings(console="off", silent=True),
        )
        # Its own step cannot take two lines of one step, nor go back after a resume.
        self._run.define_metric("*", step_metric="step")
        self.last_step = self._run.summary.get("step", -1) if self._run.resumed else -1

    def log(self, step: int, figures: Mapping[str, float]) -> None:
        self._run.log({"step": step, **figures})

    def close(self, summary: Mapping[str, float], model: Path | None, *, finished: bool) -> None:
        self._run.summary.update(dict(summary))
        if model:
            self._run.log_artifact(str(model), name=f"model-{self.identity}", type="model")
        self._run.finish(exit_code=int(not finished))


class MLflow(Client):
    def __init__(self, subject: Subject) -> None:
        from mlflow import MlflowClient
        from mlflow.entities import Param

        self._client = client = MlflowClient()
        if subject.known:
            self.identity = subject.known
            client.update_run(self.identity, "RUNNING")
            steps = (metric.step for metric in client.get_metric_history(self.identity, "train/loss"))
            self.last_step = max(steps, default=-1)
            return
        project = subject.job.track.project
        experiment = client.get_experiment_by_name(project)
        self.identity = client.create_run(
            experiment.experiment_id if experiment else client.create_experiment(project),
            tags={"mlflow.parentRunId": subject.parent} if subject.parent else {},
            run_name=subject.name,
        ).info.run_id
        parameters = [
            Param(_for_mlflow(key), str(value)[:_LONGEST_PARAMETER])
            for key, value in flatten(subject.job.model_dump()).items()
        ]
        for start in range(0, len(parameters), _MOST_PARAMETERS):
            client.log_batch(self.identity, params=parameters[start : start + _MOST_PARAMETERS])

    def log(self, step: int, figures: Mapping[str, float]) -> None:
        from mlflow.entities import Metric

        now = int(time.time() * 1000)
        metrics: list[Any] = [Metric(_for_mlflow(name), value, now, step) for name, value in figures.items()]
        self._client.log_batch(self.identity, metrics)

    def close(self, summary: Mapping[str, float], model: Path | None, *, finished: bool) -> None:
        self.log(0, summary)
        if model:
            self._client.log_artifacts(self.identity, str(model), "model")
        self._client.set_terminated(self.identity, "FINISHED" if finished else "KILLED")


def _for_mlflow(name: str) -> str:
    return re.sub(r"[^\w\-. /]", "_", name)[:250]


CLIENTS: dict[str, type[Client]] = {"tensorboard": TensorBoard, "wandb": WeightsAndBiases, "mlflow": MLflow}
