"""Comparing decoded answers with the gold ones, as counts that add up over rows."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import product
from statistics import fmean
from typing import Any, NamedTuple

from raytrain.tasks.extraction.rows import KINDS, Instance, Kind, Mention, Question
from raytrain.tasks.metrics import count_outcomes, per_label, precision_recall_f1, summary_names
from raytrain.tasks.outcome import Counts

_Value = str | tuple[int, int]


class Comparison(NamedTuple):
    """Each item is a label, followed by its values."""

    kind: Kind
    gold: set[tuple[Any, ...]]
    found: set[tuple[Any, ...]]


def compare_row(questions: Sequence[Question], answers: Sequence[list[Any]]) -> Iterator[Comparison]:
    for question, answer in zip(questions, answers, strict=True):
        if question.kind == "classification":
            yield _labelled(question, {(label,) for label in question.true_labels}, {(label,) for label, _ in answer})
        elif question.kind == "relation":
            yield _compare_relations(question, answer)
        else:
            yield from _compare_instances(question, answer)


def count(comparisons: Iterable[Comparison]) -> Counts:
    counts = Counts()
    for kind, gold, found in comparisons:
        count_outcomes(counts, kind, gold, found)
        if kind == "classification":
            counts["accuracy", "right" if gold == found else "wrong"] += 1
    return counts


class _Matcher:
    """Compares by offsets where the gold has them, else by lower-cased text."""

    def __init__(self, question: Question) -> None:
        gold = [(field, mention) for each in question.instances for field in each for mention in each[field]]
        self._uses_offsets = any(mention.offsets for _, mention in gold)
        self._by_text = {(field, mention.text.lower()) for field, mention in gold if not mention.offsets}

    def gold(self, instance: Instance) -> set[tuple[str, _Value]]:
        return {(field, self._value(field, mention)) for field in instance for mention in instance[field]}

    def found(self, instance: dict[str, Any]) -> set[tuple[str, _Value]]:
        return {
            (
                field,
                self._value(field, Mention(span["text"], (span["start"], span["end"]) if "start" in span else None)),
            )
            for field, spans in instance.items()
            for span in (spans if isinstance(spans, list) else [spans])
            if span
        }

    def _value(self, field: str, mention: Mention) -> _Value:
        text = mention.text.lower()
        by_offsets = self._uses_offsets and (field, text) not in self._by_text
        return mention.offsets if mention.offsets and by_offsets else text


def _compare_relations(question: Question, answer: list[dict[str, Any]]) -> Comparison:
    matcher = _Matcher(question)

    def tuples(instances: Iterable[set[tuple[str, _Value]]]) -> set[tuple[Any, ...]]:
        return {
            (question.name, *values)
            for instance in instances
            for values in product(*([value for field, value in instance if field == role] for role in question.fields))
        }

    # gliner2 calls the two roles head and tail, whatever the prompt called them.
    found = (dict(zip(question.fields, (pair["head"], pair["tail"]), strict=True)) for pair in answer)
    return Comparison("relation", tuples(map(matcher.gold, question.instances)), tuples(map(matcher.found, found)))


def _compare_instances(question: Question, answer: list[dict[str, Any]]) -> Iterator[Comparison]:
    """Pairs instances off by most values in common, so a value in the wrong instance is an error."""
    matcher = _Matcher(question)
    gold = [matcher.gold(instance) for instance in question.instances]
    found = [matcher.found(instance) for instance in answer]
    while gold and found:
        best_gold, best_found = max(product(gold, found), key=lambda pair: len(pair[0] & pair[1]))
        yield _labelled(question, best_gold, best_found)
        gold.remove(best_gold)
        found.remove(best_found)
    for missed in gold:
        yield _labelled(question, missed, set())
    for spurious in found:
        yield _labelled(question, set(), spurious)


def _labelled(question: Question, gold: set[Any], found: set[Any]) -> Comparison:
    prefix = "" if question.kind == "entity" else f"{question.name}."
    labelled = [{(prefix + field, *value) for field, *value in values} for values in (gold, found)]
    return Comparison(question.kind, *labelled)


def metric_names(kinds: Collection[str]) -> list[str]:
    present = [kind for kind in KINDS if kind in kinds]
    names = [name for kind in present for name in summary_names(f"{kind}_")]
    names += ["accuracy", "macro_f1"] if "classification" in present else []
    return ["mean_f1", *names] if len(present) > 1 else names


def metrics(counts: Counts, kinds: Collection[str]) -> dict[str, Any]:
    tables = {kind: per_label(counts, kind) for kind in KINDS if kind in kinds}
    scores: dict[str, Any] = {}
    for kind, table in tables.items():
        scores |= precision_recall_f1(table, f"{kind}_")
    if "classification" in tables:
        right, wrong = counts["accuracy", "right"], counts["accuracy", "wrong"]
        scores |= {"accuracy": right / max(right + wrong, 1), "macro_f1": scores["classification_macro_f1"]}
    if len(tables) > 1:
        scores = {"mean_f1": fmean(scores[f"{kind}_f1"] for kind in tables), **scores}
    return scores | {"per_label": tables}
