"""What is learnt: the task contract, which is public, and the tasks that fulfil it."""

from raytrain._errors import RowError
from raytrain.data._passes import Measure
from raytrain.tasks._outcome import Counts, Mark, Mistake, Outcome
from raytrain.tasks._task import Batch, Card, Collator, Task, TaskModel

__all__ = [
    "Batch",
    "Card",
    "Collator",
    "Counts",
    "Mark",
    "Measure",
    "Mistake",
    "Outcome",
    "RowError",
    "Task",
    "TaskModel",
]
