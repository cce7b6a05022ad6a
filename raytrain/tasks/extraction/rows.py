"""An extraction row: a text, and the questions asked of it with their answers."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

Kind = Literal["structure", "entity", "relation", "classification"]
KINDS: tuple[Kind, ...] = ("structure", "entity", "relation", "classification")
"""In the order of gliner2's prompt."""

MAX_INSTANCES = 19
"""The count head has classes for 0 to 19."""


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
    descriptions: dict[str, str] = field(default_factory=dict)
    prompt: str | None = None
    examples: list[list[str]] = field(default_factory=list)
    choices: dict[str, list[str]] = field(default_factory=dict)
    list_fields: list[str] = field(default_factory=list)
    multi_label: bool = False
    instances: list[Instance] = field(default_factory=list)
    """The answer to all but a classification. The entity question always has exactly one."""
    true_labels: list[str] = field(default_factory=list)

    @property
    def key(self) -> tuple[Kind, str]:
        return self.kind, self.name

    def dtype(self, name: str) -> str:
        return "list" if name in self.list_fields else "str"


@dataclass(frozen=True)
class Row:
    text: str
    questions: list[Question]
    labelled: frozenset[Kind]
    """The kinds that the row has a key for, even an empty one. None in a row that is only to be predicted."""
    given: str | None = None
    """In such a row, the text before its accents were composed."""


def with_spans_changed(answer: Any, change: Callable[[dict[str, Any]], dict[str, Any]]) -> Any:
    if isinstance(answer, list):
        return [with_spans_changed(member, change) for member in answer]
    if not isinstance(answer, dict):
        return answer
    if type(answer.get("start")) is int:
        return change(answer)
    return {key: with_spans_changed(member, change) for key, member in answer.items()}
