"""The questions of a whole corpus, and those that each row is asked because of them."""

from collections.abc import Iterable
from dataclasses import replace
from random import Random
from typing import Any

from raytrain.tasks.spans.rows import KINDS, Instance, Kind, Question, Row

StoredQuestion = dict[str, Any]
"""A stored question has the fields of a `Question`, as JSON."""
MAX_INSTANCES = 19
"""The count head has classes for 0 to 19."""
_MAY_BE_ABSENT: tuple[Kind, ...] = ("structure", "relation")


def summarise(questions: Iterable[Question]) -> list[StoredQuestion]:
    """Lists each question once and without answers, with every field seen, in order of first sight."""
    merged: dict[tuple[Kind, str], Any] = {}
    for question in questions:
        if question.key not in merged:
            merged[question.key] = replace(question, instances=[], true_labels=[]).stored()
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


def in_order_of(known: list[Question], asked: list[Question]) -> list[Question]:
    """Puts the questions, their fields and their choices in the known order. What is not known comes last."""

    def ordered(names: Iterable[str], model: Iterable[str]) -> list[str]:
        places = {name: place for place, name in enumerate(model)}
        return sorted(names, key=lambda name: places.get(name, len(places)))

    def reordered(question: Question) -> Question:
        model = by_key.get(question.key, question)
        fields = question.fields if question.kind == "relation" else ordered(question.fields, model.fields)
        return replace(
            question,
            fields=fields,
            descriptions={field: question.descriptions[field] for field in ordered(question.descriptions, fields)},
            choices={
                field: ordered(question.choices[field], model.choices.get(field, ()))
                for field in ordered(question.choices, fields)
            },
        )

    by_key = {question.key: question for question in known}
    places = {key: place for place, key in enumerate(by_key)}
    return sorted(map(reordered, asked), key=lambda each: (KINDS.index(each.kind), places.get(each.key, len(places))))


class Schema:
    def __init__(self, labels: list[StoredQuestion], *, unlisted_is_absent: bool, absent_types: int) -> None:
        self._absent_types = absent_types
        self._unlisted_is_absent = unlisted_is_absent
        self._questions = {question.key: question for question in (Question(**known) for known in labels)}
        self._places = {key: place for place, key in enumerate(self._questions)}
        self._by_kind = {
            kind: [question for question in self._questions.values() if question.kind == kind] for kind in KINDS
        }

    def for_training(self, row: Row, random: Random | None = None) -> list[Question]:
        """Returns the row's own questions and some that it lacks, in the order that evaluation has them."""
        asked = [self._with_record(each) if each.kind == "structure" else each for each in row.questions]
        if self._unlisted_is_absent:
            own = {question.key: question for question in asked}
            if "entity" in row.labelled:
                own = {known.key: replace(known, instances=[{}]) for known in self._by_kind["entity"]} | own
            asked = [self._complete(question) for question in own.values()]
        elif not self._absent_types:
            return asked
        absent = [each for kind in _MAY_BE_ABSENT if kind in row.labelled for each in self._absent(kind, row, random)]
        return sorted([*asked, *absent], key=self._place)

    def _with_record(self, question: Question) -> Question:
        known = self._questions.get(question.key)
        return replace(question, record=known.record) if known and known.record else question

    def _absent(self, kind: Kind, row: Row, random: Random | None) -> list[Question]:
        """Draws questions that the row lacks. Without `random`, it takes the first ones."""
        own = {question.key: question for question in row.questions if question.kind == kind}
        wanted = max(self._absent_types - sum(not question.instances for question in own.values()), 0)
        known, enough = self._by_kind[kind], wanted + len(own)
        drawn = random.sample(known, enough) if random and enough < len(known) else known[:enough]
        return [question for question in drawn if question.key not in own][:wanted]

    def _place(self, question: Question) -> int:
        """Classifications come last, and keep the row's order."""
        return len(self._places) if question.kind == "classification" else self._places[question.key]

    def for_evaluation(self, row: Row) -> list[Question]:
        """Returns questions that give nothing of the answer away: all of the corpus's, present or not."""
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
