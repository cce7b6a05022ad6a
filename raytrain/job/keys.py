"""Dotted keys over nested pydantic models: their traits, listing and setting them, and explaining a bad one."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from enum import Flag, auto
from functools import reduce
from operator import getitem
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo

from raytrain.errors import did_you_mean

Values = Mapping[str, object]
"""Values are listed by dotted job key."""
RATES, MODEL, FOLD = ("train.encoder_lr", "train.head_lr"), "model.name", "data.fold"


class Trait(Flag):
    """What a job key affects. It is set on the key's field, or on a section for all the keys in it."""

    NEUTRAL = auto()
    """The key changes how fast or how loudly a run goes, but not what it learns. A resume may change it."""
    BUDGET = auto()
    """A sweep goes on under a new value, even a finished one."""
    LENGTH = auto()
    """A run goes on under a higher value, even a finished one."""
    DATA = auto()
    """The key names data files. A resume compares their content and not their names, and `submit` sends them."""
    FILE = auto()
    """The key may name one local file, which `submit` sends."""
    READING = auto()
    """The key changes which rows are read from the files, whatever the task."""
    SAME_CORPUS = auto()
    """All its values share one prepared corpus, so a sweep may search a range of them."""
    SAME_LOSS = auto()
    """Validation losses compare across its values."""
    SCORING = auto()
    """Scores do not compare across its values, so a sweep cannot search it."""
    SCRATCH = auto()
    """The key sizes a model that starts from scratch."""
    EXPORTED = auto()
    """The key is stored in the export."""
    INFERENCE = auto()
    """`predict` and `evaluate` read it."""


@dataclass(frozen=True)
class StartsAt:
    """Marks a key whose default is `auto`. A run starts from this value, and its task or its data may change that."""

    value: object


_T = TypeVar("_T")
AUTO: Any = "auto"
if TYPE_CHECKING:
    Auto = Annotated[_T, "Tasks and the loop are given only resolved jobs, so they need not allow for `auto`."]
else:
    Auto = _T | Literal["auto"]


def dotted_fields(model: type[BaseModel], prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    """Yields every key of `model`, sections included."""
    for name, field in model.model_fields.items():
        yield prefix + name, field
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            yield from dotted_fields(field.annotation, f"{prefix}{name}.")


def flatten(mapping: Mapping[str, object], prefix: str = "") -> dict[str, object]:
    flat: dict[str, object] = {}
    for name, value in mapping.items():
        if isinstance(value, Mapping) and value:
            flat |= flatten(value, f"{prefix}{name}.")
        else:
            flat[f"{prefix}{name}"] = value
    return flat


def value_at(model: BaseModel, key: str) -> Any:
    return reduce(getitem, key.split("."), model.model_dump(include={key.partition(".")[0]}))


def is_within(key: str, sections: Iterable[str]) -> bool:
    """Tells whether `key` is one of `sections`, or lies below one."""
    return any(f"{key}.".startswith(f"{section}.") for section in sections)


def assign(mapping: dict[str, Any], key: str, value: object) -> None:
    # The keys of a search space have dots of their own.
    searched = key.removeprefix("tune.space.")
    *sections, last = key.split(".") if searched == key else ["tune", "space", searched]
    for section in sections:
        if not isinstance(mapping.get(section), dict):
            mapping[section] = {}
        mapping = mapping[section]
    mapping[last] = value


def explain(error: ValidationError, model: type[BaseModel], places: Mapping[str, str]) -> str:
    """Returns one line for each faulty key, led by its `file:line` if it came from a file."""
    valid = [key for key, _ in dotted_fields(model)]
    problems: dict[str, list[str]] = defaultdict(list)
    values: dict[str, object] = {}
    for item in error.errors():
        path = [str(part) for part in item["loc"]]
        key = ".".join(path)
        if item["type"] == "extra_forbidden" and (len(path) == 1 or ".".join(path[:-1]) in valid):
            problems[key].append(_unknown(key, item["input"], valid))
        elif item["type"] == "missing":
            problems[key].append("this key is required")
        else:
            # Below a key, the path goes on through the members of a union or the items of a list.
            while path and ".".join(path) not in valid and ".".join(path[:-1]) != "tune.space":
                path.pop()
            key = ".".join(path)
            problems[key].append(item["msg"].removeprefix("Value error, ").replace("Input should", "should"))
            if item["type"] != "value_error":
                values.setdefault(key, item["input"])
    lines = []
    for key, messages in problems.items():
        message = ", or ".join(dict.fromkeys(messages))
        if key in values:
            message += f" (got {values[key]!r})"
        lines.append(": ".join(part for part in (places.get(key), key, message) if part))
    return "\n".join(lines)


def _unknown(key: str, value: object, valid: list[str]) -> str:
    if key in valid:
        return "in a job file, write a dotted key as nested sections"
    if isinstance(value, dict) and len(value) == 1:
        key = f"{key}.{next(iter(value))}"
    misplaced = [name for name in valid if name.rpartition(".")[2] == key.rpartition(".")[2]]
    return f"unknown key; {did_you_mean(key, misplaced or valid)}"
