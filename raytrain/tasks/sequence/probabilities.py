"""A label that is a probability for each class, as `raytrain predict` writes them for a teacher."""

import math
from collections.abc import Callable, Mapping

from torch import Tensor

from raytrain.data.records import has
from raytrain.errors import RowError
from raytrain.tasks.fields import Record, brief, check_label_count

_ROUNDING = 0.02


def label_in(record: Record, field: str) -> object:
    """A row that `predict` wrote, and that has no label of its own, has the teacher's `scores`."""
    if (
        (given := record.get(field)) is None
        and has(record, "prediction")
        and isinstance(dict.get(record, "scores"), dict)
    ):
        record.get("prediction")  # It counts as read, since it follows from the scores.
        return record["scores"]
    return given


def read_probabilities(given: Mapping[str, object], name_of: Callable[[object], str]) -> dict[str, float]:
    check_label_count(len(given))
    found = {name_of(name): each for name, each in given.items() if each is not None}
    numbers = {name: float(each) for name, each in found.items() if isinstance(each, int | float) and 0 <= each <= 1}
    if not numbers or len(numbers) < len(found):
        raise RowError(f"a label should be a name, or have a probability from 0 to 1 for each name: {brief(given)}")
    return numbers


def adds_up(probabilities: Mapping[str, float]) -> bool:
    """Tells whether the classes exclude each other."""
    return math.isclose(sum(probabilities.values()), 1, abs_tol=_ROUNDING)


def answer_of(probabilities: Mapping[str, float]) -> str | list[str]:
    if adds_up(probabilities):
        return max(probabilities, key=probabilities.__getitem__)
    return [name for name, each in probabilities.items() if each > 0.5]


def class_numbers(targets: Tensor) -> Tensor:
    """Returns each row's class, from the targets of a single-label batch."""
    return targets if targets.ndim == 1 else targets.argmax(1)
