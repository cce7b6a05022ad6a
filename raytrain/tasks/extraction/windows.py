"""Cutting a long row into overlapping windows, and putting their answers together again."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Any, NamedTuple

from raytrain.tasks.extraction.example import CUT, Example
from raytrain.tasks.extraction.parse import distinct_instances
from raytrain.tasks.extraction.rows import Instance, Mention, Question, Row, with_spans_changed

SPREAD = "spread over more than one window"
STORED = "raytrain_window"
"""The only key of a window that is stored in a row's place."""


class Window(NamedTuple):
    example: Example
    shift: int
    """Where its text starts in the row's."""
    own: range
    """The characters of the row's text that lie nearer to its middle than to its neighbours'."""
    held: frozenset[tuple[int, int, str, Mention]] = frozenset()
    """The row's mentions that it has, each after the numbers of its question and instance, and its field."""


class Document(NamedTuple):
    whole: Example
    windows: list[Window]

    def lost_labels(self, max_width: int) -> Iterator[tuple[str, str]]:
        if self.windows[0].example is self.whole:
            yield from self.whole.lost_labels(max_width)
            return
        held = frozenset().union(*(window.held for window in self.windows))
        crowded = {label: reason for window in self.windows for reason, label in window.example.lost_labels(max_width)}
        for index, question in enumerate(self.whole.questions):
            for number, instance in enumerate(question.instances):
                for field, mention in _mentions(instance):
                    label = f"{question.name}.{field}: {mention.text}"
                    reason = self.whole.obstacle(question, 1, field, mention, max_width)
                    if reason in (None, CUT):
                        reason = crowded.get(label) if (index, number, field, mention) in held else SPREAD
                    if reason:
                        yield reason, label

    def merge(self, answers: Sequence[list[list[Any]]]) -> list[list[Any]]:
        """The answer to each question, from those of each window."""
        if self.windows[0].example is self.whole:
            return answers[0]
        return [
            _merge(question, self.windows, parts)
            for question, *parts in zip(self.whole.questions, *answers, strict=True)
        ]


def uncut(example: Example) -> Document:
    return Document(example, [Window(example, 0, range(len(example.text)))])


def cut(whole: Example, encode: Callable[[str, list[Question]], Example], overlap: int, most_words: int) -> Document:
    words, shift = whole.uncut, len(whole.choice_words)
    count = len(words.tokens) - (words.starts[-1] >= len(whole.text))  # Without the full stop that gliner2 adds.
    places = {
        (index, number, field, mention): [
            (first - shift, last - shift) for first, last in whole.spans(question, field, mention)
        ]
        for index, question in enumerate(whole.questions)
        for number, instance in enumerate(question.instances)
        for field, mention in _mentions(instance)
    }
    windows: list[Window] = []
    first = stop = own_start = 0
    while stop < count:
        stop = min(first + most_words, count)
        trial = encode(whole.text[words.starts[first] : words.ends[stop - 1]], whole.questions)
        stop = min(stop, first + max(len(trial.words.tokens) - 1, 1)) if trial.truncated else stop
        following = stop - min(overlap, (stop - first) // 2)
        own_stop = words.starts[(following + stop) // 2] if stop < count else len(whole.text)
        inside = {key for key, spans in places.items() if any(first <= left and right < stop for left, right in spans)}
        start = words.starts[first]
        questions, held = _restrict(whole.questions, inside, start)
        example = encode(whole.text[start : words.ends[stop - 1]], questions)
        windows.append(Window(example, start, range(own_start, own_stop), held))
        first, own_start = following, own_stop
    return Document(whole, windows)


def _mentions(instance: Instance) -> Iterator[tuple[str, Mention]]:
    return ((field, mention) for field, mentions in instance.items() for mention in mentions)


def _restrict(questions: list[Question], inside: set[Any], shift: int) -> tuple[list[Question], frozenset[Any]]:
    """A structure keeps the fields that are inside, and a relation stays only if all its roles are."""
    restricted, held = [], set()
    for index, question in enumerate(questions):
        instances = []
        for number, instance in enumerate(question.instances):
            spans = [each for each in _mentions(instance) if each[0] not in question.choices]
            kept = [each for each in spans if (index, number, *each) in inside]
            if question.kind == "relation" and len({field for field, _ in kept}) < len(instance):
                continue
            if kept or not spans:
                kept += [each for each in _mentions(instance) if each[0] in question.choices]
            own: Instance = {}
            for field, mention in kept:
                held.add((index, number, field, mention))
                offsets = mention.offsets and (mention.offsets[0] - shift, mention.offsets[1] - shift)
                own.setdefault(field, []).append(Mention(mention.text, offsets))
            instances.append(own)
        restricted.append(
            replace(question, instances=instances if question.kind == "entity" else distinct_instances(instances))
        )
    return restricted, frozenset(held)


def _merge(question: Question, windows: Sequence[Window], parts: Sequence[list[Any]]) -> list[Any]:
    if question.kind == "classification":
        surest = dict(sorted((each for part in parts for each in part), key=lambda each: each[1]))
        return sorted(surest.items(), key=lambda each: -each[1])[: None if question.multi_label else 1]
    found = [
        (window, with_spans_changed(each, partial(_shifted, window.shift)))
        for window, part in zip(windows, parts, strict=True)
        for each in part
    ]
    if question.kind != "entity":
        return list({_identity(instance): instance for _, instance in found}.values())
    merged: dict[str, list[Any]] = {field: [] for field in question.fields}
    for window, instance in found:
        for field, spans in instance.items():
            merged[field] += [span for span in _spans(spans) if span["start"] in window.own]
    return [merged]


def _spans(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value] if value else []


def _identity(instance: dict[str, Any]) -> frozenset[Any]:
    return frozenset(
        (field, span.get("start"), span["text"]) for field, spans in instance.items() for span in _spans(spans)
    )


def _shifted(shift: int, span: dict[str, Any]) -> dict[str, Any]:
    return span | {"start": span["start"] + shift, "end": span["end"] + shift}


def to_record(window: Window, row: Row) -> dict[str, Any]:
    questions = [
        asdict(question)
        | {"instances": [{field: list(map(list, own)) for field, own in each.items()} for each in question.instances]}
        for question in window.example.questions
    ]
    return {STORED: [window.example.text, questions, sorted(row.labelled)]}


def from_record(record: dict[str, Any]) -> Row:
    def mentions(stored: list[Any]) -> list[Mention]:
        return [Mention(text, offsets and tuple(offsets)) for text, offsets in stored]

    text, questions, labelled = record[STORED]
    for question in questions:
        question["instances"] = [
            {field: mentions(own) for field, own in each.items()} for each in question["instances"]
        ]
    return Row(text, [Question(**question) for question in questions], frozenset(labelled))
