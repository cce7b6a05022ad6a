"""Matching extraction's decoded answers with the gold ones, and the scores that follow."""

from collections.abc import Collection, Iterator, Sequence
from itertools import product
from statistics import fmean
from typing import Any

from raytrain.tasks.extraction.causes import Items, Match, error_causes, with_causes
from raytrain.tasks.outcome import Counts, Item, per_label, precision_recall_f1
from raytrain.tasks.spans.comparison import Comparison, Value
from raytrain.tasks.spans.rows import KINDS, Answer, Found, Instance, Mention, Question, Span, spans_in


def compare_row(questions: Sequence[Question], answers: Sequence[Answer]) -> Iterator[Comparison]:
    matches = []
    for question, answer in zip(questions, answers, strict=True):
        instances = [each for each in answer if isinstance(each, dict)]
        if question.kind == "classification":
            found: Items = {(each[0],): set() for each in answer if not isinstance(each, dict)}
            matches.append(_labelled(question, {(label,) for label in question.true_labels}, found))
        elif question.kind == "relation":
            matches.append(_match_relations(question, instances))
        else:
            matches += _match_instances(question, instances)
    return with_causes(matches)


class _Matcher:
    """Compares by offsets where the gold has them, else by lower-cased text."""

    def __init__(self, question: Question) -> None:
        gold = [(field, mention) for each in question.instances for field in each for mention in each[field]]
        self._uses_offsets = any(mention.offsets for _, mention in gold)
        self._by_text = {(field, mention.text.lower()) for field, mention in gold if not mention.offsets}

    def gold(self, instance: Instance) -> set[Item]:
        return {(field, self._value(field, mention)) for field in instance for mention in instance[field]}

    def found(self, instance: Found) -> Items:
        items: Items = {}
        for field, span in spans_in(instance):
            offsets = (span["start"], span["end"]) if "start" in span else None
            forms = items.setdefault((field, self._value(field, Mention(span["text"], offsets))), set())
            if offsets:
                forms.update([(offsets,), (span["text"].lower(),)])
        return items

    def _value(self, field: str, mention: Mention) -> Value:
        text = mention.text.lower()
        by_offsets = self._uses_offsets and (field, text) not in self._by_text
        return mention.offsets if mention.offsets and by_offsets else text


def _match_relations(question: Question, answer: list[Found]) -> Match:
    matcher = _Matcher(question)

    def relations(instance: Collection[Item]) -> Iterator[tuple[Item, tuple[Item, ...]]]:
        for roles in product(*([item for item in instance if item[0] == role] for role in question.fields)):
            yield (question.name, *(item[-1] for item in roles)), roles

    found: Items = {}
    for pair in answer:
        # gliner2 calls the two roles head and tail, whatever the prompt called them.
        mentions = matcher.found(dict(zip(question.fields, (pair["head"], pair["tail"]), strict=True)))
        for item, (head, tail) in relations(mentions):
            found.setdefault(item, set()).update(first + last for first in mentions[head] for last in mentions[tail])
    return Match("relation", {item for each in question.instances for item, _ in relations(matcher.gold(each))}, found)


def _match_instances(question: Question, answer: list[Found]) -> Iterator[Match]:
    """Pairs instances off by most values in common, so a value in the wrong instance is an error."""
    matcher = _Matcher(question)
    gold = [matcher.gold(instance) for instance in question.instances]
    found = [matcher.found(instance) for instance in answer]
    while gold and found:
        best_gold, best_found = max(product(gold, found), key=lambda pair: len(pair[0].intersection(pair[1])))
        yield _labelled(question, best_gold, best_found)
        gold.remove(best_gold)
        found.remove(best_found)
    for missed in gold:
        yield _labelled(question, missed, {})
    for spurious in found:
        yield _labelled(question, set(), spurious)


def _labelled(question: Question, gold: set[Item], found: Items) -> Match:
    if question.kind == "entity":
        return Match("entity", gold, found)

    def named(item: Item) -> Item:
        return (f"{question.name}.{item[0]}", *item[1:])

    return Match(question.kind, set(map(named, gold)), {named(item): forms for item, forms in found.items()})


def metric_names(kinds: Collection[str]) -> list[str]:
    return [name for name, score in metrics(Counts(), kinds).items() if not isinstance(score, dict)]


def metrics(counts: Counts, kinds: Collection[str]) -> dict[str, object]:
    tables = {kind: per_label(counts, kind) for kind in KINDS if kind in kinds}
    scores: dict[str, float] = {}
    for kind, table in tables.items():
        scores |= precision_recall_f1(table, f"{kind}_")
    if "classification" in tables:
        right, wrong = counts["accuracy", "right"], counts["accuracy", "wrong"]
        scores |= {"accuracy": right / max(right + wrong, 1), "macro_f1": scores["classification_macro_f1"]}
    if len(tables) > 1:
        scores = {"mean_f1": fmean(scores[f"{kind}_f1"] for kind in tables), **scores}
    causes = error_causes(counts, kinds)
    return {**scores, "per_label": tables, **({"error_causes": causes} if causes else {})}


def surest_error(
    questions: Sequence[Question], answers: Sequence[Answer], comparisons: Sequence[Comparison]
) -> float | None:
    """Finds the highest confidence of a spurious item. A relation without its own has the lower of its two spans'."""
    spurious = [item for each in comparisons for item in each.found - each.gold]
    confidences: dict[Item, float] = {}

    def note(label: str, confidence: float, *spans: Span) -> None:
        values: list[list[Value]] = [
            [span["text"].lower(), (span.get("start", 0), span.get("end", 0))] for span in spans
        ]
        for each in product(*values):
            confidences[label, *each] = max(confidence, confidences.get((label, *each), 0))

    for question, answer in zip(questions, answers if spurious else (), strict=False):
        for found in answer:
            if not isinstance(found, dict):
                note(f"{question.name}.{found[0]}", found[1])
                continue
            for field, span in spans_in(found):
                label = {"entity": field, "relation": question.name}.get(question.kind, f"{question.name}.{field}")
                note(label, span["confidence"], span)
            pair: dict[str, Any] = found
            if question.kind == "relation" and "confidence" in pair:  # Only a boundary model gives one.
                note(question.name, pair["confidence"], pair["head"], pair["tail"])
    return max(
        (
            confidences[item] if item in confidences else min(confidences[item[0], value] for value in item[1:])
            for item in spurious
        ),
        default=None,
    )
