"""The questions that an extraction row is asked, and their answers.

A row brings questions of its own. `Schema` adds those of the corpus that it lacks, and `Augmenter` varies them.
"""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from random import Random
from typing import Any, Literal, NamedTuple, NotRequired, TypedDict, TypeVar, cast

from raytrain.job import Augment

Kind = Literal["structure", "entity", "relation", "classification"]
KINDS: tuple[Kind, ...] = ("structure", "entity", "relation", "classification")
"""In the order of gliner2's prompt."""

MAX_INSTANCES = 19
"""The count head has classes for 0 to 19."""
_MAY_BE_ABSENT: tuple[Kind, ...] = ("structure", "relation")
_T = TypeVar("_T")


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

    @property
    def key(self) -> tuple[Kind, str]:
        return self.kind, self.name

    def dtype(self, name: str) -> str:
        return "list" if name in self.list_fields else "str"


class StoredQuestion(TypedDict):
    """A `Question` as JSON."""

    kind: Kind
    name: str
    fields: list[str]
    descriptions: dict[str, str]
    prompt: str | None
    examples: list[list[str]]
    choices: dict[str, list[str]]
    list_fields: list[str]
    multi_label: bool
    instances: list[Instance]
    true_labels: list[str]


@dataclass(frozen=True)
class Row:
    text: str
    questions: list[Question]
    labelled: frozenset[Kind]
    """The kinds that the row has a key for, even an empty one. None in a row that is only to be predicted."""
    given: str | None = None
    """In such a row, the text before its accents were composed."""


class Span(TypedDict):
    """As gliner2 decodes it. A choice has no offsets."""

    text: str
    confidence: float
    start: NotRequired[int]
    end: NotRequired[int]


Found = dict[str, Span | list[Span] | None]
Answer = Sequence[Found | tuple[str, float]]
"""To one question: the instances found, or the labels with their confidence."""


def spans_in(found: Found) -> list[tuple[str, Span]]:
    """Not the score that a boundary model gives a relation beside its spans."""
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


def distinct_instances(instances: list[Instance]) -> list[Instance]:
    """Without repeats, and without those that have no value at all."""
    filled = [{field: values for field, values in instance.items() if values} for instance in instances]
    keyed = {frozenset((field, *values) for field, values in instance.items()): instance for instance in filled}
    return [instance for instance in keyed.values() if instance]


def summarise(questions: Iterable[Question]) -> list[StoredQuestion]:
    """Each question once and without answers, with every field seen, in order of first sight."""
    merged: dict[tuple[Kind, str], Any] = {}
    for question in questions:
        if question.key not in merged:
            merged[question.key] = asdict(replace(question, instances=[], true_labels=[]))
            merged[question.key] |= {"fields": {}, "list_fields": {}, "choices": {}}
        known = merged[question.key]
        known["fields"] |= dict.fromkeys(question.fields)
        known["list_fields"] |= dict.fromkeys(question.list_fields)
        known["prompt"] = known["prompt"] or question.prompt
        known["multi_label"] |= question.multi_label
        for field, description in question.descriptions.items():
            known["descriptions"].setdefault(field, description)
        for field, choices in question.choices.items():
            known["choices"].setdefault(field, {}).update(dict.fromkeys(choices))
    for known in merged.values():
        known["fields"], known["list_fields"] = list(known["fields"]), list(known["list_fields"])
        described = known["descriptions"]
        known["descriptions"] = {field: described[field] for field in known["fields"] if field in described}
        known["choices"] = {field: list(choices) for field, choices in known["choices"].items()}
    return sorted(merged.values(), key=lambda known: KINDS.index(known["kind"]))


class Schema:
    """The questions of a whole corpus, and those that a row is asked because of them."""

    def __init__(self, labels: list[StoredQuestion], *, unlisted_is_absent: bool, absent_types: int) -> None:
        self._absent_types = absent_types
        self._unlisted_is_absent = unlisted_is_absent
        self._questions = {question.key: question for question in (Question(**known) for known in labels)}
        self._places = {key: place for place, key in enumerate(self._questions)}
        self._by_kind = {
            kind: [question for question in self._questions.values() if question.kind == kind] for kind in KINDS
        }

    def for_training(self, row: Row, random: Random | None = None) -> list[Question]:
        """The row's own questions and some that it lacks, in the order that evaluation has them."""
        asked = row.questions
        if self._unlisted_is_absent:
            own = {question.key: question for question in asked}
            if "entity" in row.labelled:
                own = {known.key: replace(known, instances=[{}]) for known in self._by_kind["entity"]} | own
            asked = [self._complete(question) for question in own.values()]
        elif not self._absent_types:
            return asked
        absent = [each for kind in _MAY_BE_ABSENT if kind in row.labelled for each in self._absent(kind, row, random)]
        return sorted([*asked, *absent], key=self._place)

    def _absent(self, kind: Kind, row: Row, random: Random | None) -> list[Question]:
        """Without `random`, the first ones."""
        own = {question.key: question for question in row.questions if question.kind == kind}
        wanted = max(self._absent_types - sum(not question.instances for question in own.values()), 0)
        known, enough = self._by_kind[kind], wanted + len(own)
        drawn = random.sample(known, enough) if random and enough < len(known) else known[:enough]
        return [question for question in drawn if question.key not in own][:wanted]

    def _place(self, question: Question) -> int:
        """Classifications come last, and keep the row's order."""
        return len(self._places) if question.kind == "classification" else self._places[question.key]

    def for_evaluation(self, row: Row) -> list[Question]:
        """Questions that give nothing of the answer away: all of the corpus's, present or not."""
        if not row.labelled:
            return row.questions
        own = {question.key: question for question in row.questions}

        def answered(known: Question) -> Question:
            unanswered: list[Instance] = [{}] if known.kind == "entity" else []
            return replace(known, instances=own[known.key].instances if known.key in own else unanswered)

        entities = [question for question in row.questions if question.kind == "entity"]
        return [
            *map(answered, self._by_kind["structure"]),
            *(map(answered, self._by_kind["entity"]) if self._unlisted_is_absent else entities),
            *map(answered, self._by_kind["relation"]),
            # A row's labels are part of its question, but the number of its true labels is not.
            *(
                replace(question, multi_label=self._questions[question.key].multi_label)
                for question in row.questions
                if question.kind == "classification"
            ),
        ]

    def _complete(self, question: Question) -> Question:
        if question.kind not in ("entity", "structure"):
            return question
        known = self._questions[question.key]
        return replace(
            question,
            fields=known.fields,
            descriptions=known.descriptions | question.descriptions,
            choices={field: choices for field, choices in known.choices.items() if field not in question.fields}
            | question.choices,
        )


class Augmenter:
    """Varies one training row's prompt, so that the model reads the schema and does not learn it by heart."""

    def __init__(self, rates: Augment, random: Random) -> None:
        self._rates = rates
        self._random = random

    def vary(self, questions: list[Question]) -> list[Question]:
        rates = self._rates
        by_kind = {
            "entity": (rates.drop_entities, self._entities),
            "structure": (rates.drop_structure, self._structure),
            "relation": (rates.drop_relation, self._relation),
            "classification": (rates.drop_classification, self._classification),
        }
        varied = []
        for question in questions:
            drop_rate, vary = by_kind[question.kind]
            if not self._chance(drop_rate):
                varied.append(vary(question))
        asked = [question for question in varied if question.fields]
        # A row that lost every question would teach nothing in this epoch.
        return self._shuffled(asked, rates.shuffle_tasks) or questions

    def _entities(self, question: Question) -> Question:
        rates = self._rates
        types = self._shuffled(self._thinned(question.fields, rates.drop_entity_type), rates.shuffle_entity_types)
        question = replace(question, fields=types)
        if set(types) <= set(question.descriptions) and self._chance(rates.rename_entity_types):
            return self._renamed(question, "entity")
        return self._described(question)

    def _structure(self, question: Question) -> Question:
        rates = self._rates
        fields = self._shuffled(self._thinned(question.fields, rates.drop_field), rates.shuffle_fields)
        kept = [{field: instance.get(field, []) for field in fields} for instance in question.instances]
        choices = {
            field: self._shuffled(question.choices[field], rates.shuffle_choices)
            for field in fields
            if field in question.choices
        }
        question = replace(question, fields=fields, choices=choices, instances=distinct_instances(kept))
        return self._renamed(question, "field") if self._chance(rates.rename_fields) else self._described(question)

    def _relation(self, question: Question) -> Question:
        if len(question.fields) == 2 and self._chance(self._rates.swap_head_tail):
            return replace(question, fields=question.fields[::-1])
        return question

    def _classification(self, question: Question) -> Question:
        rates = self._rates
        count = int(len(question.fields) * self._random.random() * rates.drop_labels)
        dropped = set(self._random.sample(question.fields, count))
        if self._chance(rates.keep_true_label):
            dropped -= set(question.true_labels)
        labels = self._shuffled([label for label in question.fields if label not in dropped], rates.shuffle_labels)
        examples = [] if self._chance(rates.hide_examples) else self._shuffled(question.examples, 1)
        question = replace(question, fields=labels, examples=examples)
        return self._renamed(question, "label") if self._chance(rates.rename_labels) else self._described(question)

    def _described(self, question: Question) -> Question:
        shown = [] if self._chance(self._rates.hide_descriptions) else list(question.descriptions.items())
        return replace(question, descriptions=dict(self._shuffled(shown, 1)))

    def _renamed(self, question: Question, stem: str) -> Question:
        """The descriptions are then all that tells the fields apart, so they are never hidden."""
        names = {field: f"{stem} {number}" for number, field in enumerate(question.fields, 1)}
        return replace(
            question,
            fields=list(names.values()),
            descriptions={names[old]: question.descriptions.get(old, old) for old in self._shuffled([*names], 1)},
            examples=[[text, names[label]] for text, label in question.examples if label in names],
            choices={names[field]: choices for field, choices in question.choices.items()},
            instances=[
                {names[field]: values for field, values in instance.items() if field in names}
                for instance in question.instances
            ],
            true_labels=[names[label] for label in question.true_labels if label in names],
        )

    def _chance(self, rate: float) -> bool:
        return self._random.random() < rate

    def _thinned(self, items: Sequence[_T], rate: float) -> list[_T]:
        return [item for item in items if not self._chance(rate)]

    def _shuffled(self, items: Sequence[_T], rate: float) -> list[_T]:
        return self._random.sample(items, len(items)) if self._chance(rate) else list(items)
