"""A row as the questions that it is asked, with their gold answers, and the answers that a model finds."""

import dataclasses
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, NotRequired, TypedDict, cast

from raytrain.tasks.fields import composed

Kind = Literal["structure", "entity", "relation", "classification"]
KINDS: tuple[Kind, ...] = ("structure", "entity", "relation", "classification")
"""The kinds stand in the order of gliner2's prompt."""


class Mention(NamedTuple):
    text: str
    offsets: tuple[int, int] | None = None


Instance = dict[str, list[Mention]]


@dataclass(frozen=True)
class Question:
    """One task in a prompt."""

    kind: Kind
    name: str
    fields: list[str]
    """Entity types, structure fields, relation roles or class labels."""
    descriptions: dict[str, str] = dataclasses.field(default_factory=dict)
    prompt: str | None = None
    examples: list[list[str]] = dataclasses.field(default_factory=list)
    choices: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    list_fields: list[str] = dataclasses.field(default_factory=list)
    multi_label: bool = False
    instances: list[Instance] = dataclasses.field(default_factory=list)
    """The answer to all but a classification. The entity question always has exactly one."""
    true_labels: list[str] = dataclasses.field(default_factory=list)
    record: dict[str, Any] | None = None
    """How a boundary model tells a structure's instances apart, as in gliner2's `record_metadata`."""

    @property
    def key(self) -> tuple[Kind, str]:
        return self.kind, self.name

    def stored(self) -> dict[str, Any]:
        return {name: value for name, value in dataclasses.asdict(self).items() if name != "record" or value}

    def dtype(self, name: str) -> str:
        return "list" if name in self.list_fields else "str"


@dataclass(frozen=True)
class Row:
    text: str
    questions: list[Question]
    labelled: frozenset[Kind]
    """The kinds that the row has a key for, even an empty one. None in a row that is only to be predicted."""
    given: str | None = None
    """A row that is only to be predicted also keeps its text from before its accents were composed."""
    record_metadata: Any = None
    """As it was given. Only a boundary model reads it."""


class Span(TypedDict):
    """This is a span as gliner2 decodes it. A choice has no offsets."""

    text: str
    confidence: float
    start: NotRequired[int]
    end: NotRequired[int]


Found = dict[str, Span | list[Span] | None]
Answer = Sequence[Found | tuple[str, float]]
"""An answer has the instances found, or the labels with their confidence."""


def spans_in(found: Found) -> list[tuple[str, Span]]:
    """Lists each field's spans, and skips the score that a boundary model gives a relation beside its spans."""
    listed = {field: spans if isinstance(spans, list) else [spans] for field, spans in found.items() if spans}
    return [(field, span) for field, spans in listed.items() for span in spans if span and isinstance(span, dict)]


def with_spans_changed(answer: Any, change: Callable[[Span], Span]) -> Any:
    if isinstance(answer, list):
        return [with_spans_changed(member, change) for member in answer]
    if not isinstance(answer, dict):
        return answer
    if type(answer.get("start")) is int:
        return change(cast(Span, answer))
    return {key: with_spans_changed(member, change) for key, member in answer.items()}


def in_given_text(prediction: Any, text: str, given: str | None) -> Any:
    """Moves the spans from `text` to the text as it was given, before its accents were composed."""
    if not given or given == text:
        return prediction

    def offset_in_given(offset: int) -> int:
        return bisect_right(range(len(given) + 1), offset, key=lambda place: len(composed(given[:place]))) - 1

    def moved(span: Span) -> Span:
        start, end = offset_in_given(span["start"]), offset_in_given(span["end"])
        return span | {"text": given[start:end], "start": start, "end": end}

    return with_spans_changed(prediction, moved)


def distinct_instances(instances: list[Instance]) -> list[Instance]:
    """Drops repeats, and the instances that have no value at all."""
    filled = [{field: values for field, values in instance.items() if values} for instance in instances]
    keyed = {frozenset((field, *values) for field, values in instance.items()): instance for instance in filled}
    return [instance for instance in keyed.values() if instance]
