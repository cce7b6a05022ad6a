"""Finding the task that a job names."""

from typing import Any

from raytrain.job import Job
from raytrain.tasks._task import Task
from raytrain.tasks.extraction._task import ExtractionTask

_TASKS: dict[str, type[Task[Any]]] = {"extraction": ExtractionTask}


def create_task(job: Job) -> Task[Any]:
    return _TASKS[job.task](job)
