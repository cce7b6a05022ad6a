"""What is learnt: the task contract, which is public, and the tasks that fulfil it."""

from raytrain._errors import RowError
from raytrain.data._passes import Measure
from raytrain.tasks._task import Batch, Collator, Counts, Task, TaskModel

__all__ = ["Batch", "Collator", "Counts", "Measure", "RowError", "Task", "TaskModel"]
