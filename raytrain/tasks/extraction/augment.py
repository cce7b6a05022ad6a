"""Varying a training row's prompt, so that the model reads the schema and does not learn it by heart."""

from collections.abc import Sequence
from dataclasses import replace
from random import Random
from typing import TypeVar

from raytrain.job import Augment
from raytrain.tasks.spans.rows import Question, distinct_instances

_T = TypeVar("_T")


class Augmenter:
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
        if question.record:  # It names its fields.
            return self._described(replace(question, fields=self._shuffled(question.fields, rates.shuffle_fields)))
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
