"""The list of the built-in tasks, and finding the task that a job names."""

import importlib
import inspect
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from raytrain.data.reader import PlainReader
from raytrain.errors import UserError
from raytrain.job import Job
from raytrain.tasks.causal_lm.spec import CAUSAL_LM
from raytrain.tasks.embedding.spec import EMBEDDING
from raytrain.tasks.extraction.spec import EXTRACTION
from raytrain.tasks.preference.spec import PREFERENCE
from raytrain.tasks.reranking.spec import RERANKING
from raytrain.tasks.seq2seq.spec import SEQ2SEQ
from raytrain.tasks.sequence.classification_spec import CLASSIFICATION
from raytrain.tasks.sequence.multiple_choice_spec import MULTIPLE_CHOICE
from raytrain.tasks.sequence.regression_spec import REGRESSION
from raytrain.tasks.spec import TaskSpec
from raytrain.tasks.tagging.spec import TAGGING

if TYPE_CHECKING:
    from raytrain.tasks.contract import Task

TASKS = {
    spec.name: spec
    for spec in (
        *(EXTRACTION, TAGGING, CLASSIFICATION, REGRESSION, MULTIPLE_CHOICE),
        *(SEQ2SEQ, CAUSAL_LM, EMBEDDING, RERANKING, PREFERENCE),
    )
}
OWN_TASK = TaskSpec("", "raytrain.tasks.contract:Task", PlainReader, answer=None)
"""This is the record of a user's task that inherits from no built-in one."""


def spec_of(task: str) -> TaskSpec:
    """Returns the record of a built-in task, or of the one that a user's class inherits from."""
    if task in TASKS:
        return TASKS[task]
    by_class = {spec.task_class: spec for spec in TASKS.values()}
    bases = (f"{base.__module__}:{base.__name__}" for base in _import_class(task).__mro__)
    return next((by_class[base] for base in bases if base in by_class), OWN_TASK)


def import_built_in(task: str) -> None:
    """Imports the task's libraries. A user's own task is passed over, since importing it may start threads."""
    if task in TASKS:
        _import_class(task)


def create_task(job: Job) -> "Task":
    if inspect.isabstract(kind := _import_class(job.task)):
        raise UserError(f"task: {kind.__name__} lacks {', '.join(sorted(kind.__abstractmethods__))}")
    task = kind(job.resolved())
    task.stated = job
    return task


def _import_class(task: str) -> "type[Task]":
    from raytrain.tasks.contract import Task, received_classes  # It imports torch.

    module_name, _, class_name = (TASKS[task].task_class if task in TASKS else task).partition(":")
    if task not in TASKS and str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))  # `python -m raytrain` does the same.
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):
            raise
        raise UserError(f"task: no module '{module_name}' is installed, or lies in {Path.cwd()}") from None
    kind = getattr(module, class_name, received_classes.get(task))
    if not (inspect.isclass(kind) and issubclass(kind, Task)):
        raise UserError(f"task: {module_name} has no subclass of Task named '{class_name}'")
    return kind
