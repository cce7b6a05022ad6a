"""What is learnt: the task contract, which is public, and the tasks that fulfil it."""

from raytrain.data.passes import Measure
from raytrain.errors import RowError
from raytrain.tasks.contract import Batch, Card, Collator, Task, TaskModel
from raytrain.tasks.outcome import Counts, Mark, Mistake, Outcome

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
