"""A row as tokens, cut into overlapping windows if it is long, and the windows' answers put together again."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

from pydantic import TypeAdapter

from raytrain.tasks.extraction.gliner2_compat import Limits, Prompt, Prompter, Words
from raytrain.tasks.extraction.schema import MAX_INSTANCES
from raytrain.tasks.fields import Record
from raytrain.tasks.long_rows import lay_windows
from raytrain.tasks.spans.row_layouts import ASTRAL
from raytrain.tasks.spans.rows import (
    Answer,
    Found,
    Instance,
    Mention,
    Question,
    Row,
    Span,
    distinct_instances,
    spans_in,
    with_spans_changed,
)

CUT = "cut by model.max_length"
OFF_BOUNDARIES = "not on word boundaries"
AFTER_EMOJI = "not on word boundaries, with offsets that may be counted in UTF-16"
TOO_WIDE = "wider than extraction.max_width"
TOO_MANY = f"past the limit of {MAX_INSTANCES} instances"
SPREAD = "spread over more than one window"
STORED = "raytrain_window"
"""This is the only key of a window that is stored in a row's place."""
_QUESTIONS = TypeAdapter(list[Question])
_Held = tuple[int, int, str, Mention]
"""One of a row's mentions, after the numbers of its question and instance, and its field."""


@dataclass(frozen=True)
class Example:
    """A row as tokens, cut to the model's length, and where its answers lie among its words."""

    text: str
    questions: list[Question]
    prompt: Prompt
    choice_words: list[str]
    words: Words
    """The words that fit, which may be none."""
    uncut: Words
    prompter: Prompter

    @classmethod
    def encode(
        cls, prompter: Prompter, text: str, questions: list[Question], choice_words: list[str], max_length: int
    ) -> "Example":
        uncut = prompter.words(text)
        prompt = prompter.prompt(questions, choice_words + uncut.tokens[:max_length])
        bounds = [*prompt.word_positions, len(prompt.token_ids)]
        kept = max(bisect_right(bounds, max_length) - 1, 0)
        # A word can have no token at all, and borrows the next word's; so it cannot be the last.
        kept = bisect_left(bounds, bounds[kept])
        prompt = Prompt(prompt.token_ids[: bounds[kept]], prompt.markers, bounds[:kept])
        count = max(kept - len(choice_words), 0)
        words = Words(uncut.text, uncut.tokens[:count], uncut.starts[:count], uncut.ends[:count])
        return cls(text, questions, prompt, choice_words, words, uncut, prompter)

    @property
    def truncated(self) -> bool:
        return len(self.words.tokens) < len(self.uncut.tokens)

    @property
    def word_count(self) -> int:
        """The choice words count: spans are scored over them too."""
        return len(self.prompt.word_positions)

    @cached_property
    def span_questions(self) -> list[Question]:
        return [question for question in self.questions if question.kind != "classification"]

    def mentions(self) -> Iterator[tuple[Question, _Held]]:
        for index, question in enumerate(self.questions):
            for number, instance in enumerate(question.instances):
                yield from ((question, (index, number, *each)) for each in _mentions(instance))

    def spans(self, question: Question, field: str, mention: Mention) -> list[tuple[int, int]]:
        """Lists the first and last word of each place where the mention stands, in the uncut text."""
        if field in question.choices:
            return [(at, at) for at, word in enumerate(self.choice_words) if word.lower() == mention.text.lower()]
        shift = len(self.choice_words)
        if mention.offsets:
            start, end = mention.offsets
            # Offsets inside a word are rounded outward, as gliner2 rounds them.
            return [(shift + bisect_right(self.uncut.ends, start), shift + bisect_left(self.uncut.starts, end) - 1)]
        wanted = self.prompter.split(mention.text)
        words, places = self._index
        return [
            (at, at + len(wanted) - 1) for at in places.get(wanted[0], ()) if words[at : at + len(wanted)] == wanted
        ]

    @cached_property
    def _index(self) -> tuple[list[str], dict[str, list[int]]]:
        words, places = self.choice_words + self.uncut.tokens, defaultdict(list)
        for at, word in enumerate(words):
            places[word].append(at)
        return words, places

    def lost_labels(self, limits: Limits) -> Iterator[tuple[str, str]]:
        """Yields the reason and the label for each mention that the model can never give exactly."""
        for question, (_, number, field, mention) in self.mentions():
            if reason := self.obstacle(question, number + 1, field, mention, limits):
                yield reason, f"{question.name}.{field}: {mention.text}"

    def obstacle(self, question: Question, number: int, field: str, mention: Mention, limits: Limits) -> str | None:
        spans = self.spans(question, field, mention)
        inside_word = mention.offsets and not all(map(_holds, (self.uncut.starts, self.uncut.ends), mention.offsets))
        if not spans or inside_word:
            follows_emoji = mention.offsets and ASTRAL.search(self.text, 0, mention.offsets[1])
            return AFTER_EMOJI if follows_emoji else OFF_BOUNDARIES
        first, last = spans[0]
        if last - first >= limits.words:
            return TOO_WIDE
        if last >= self.word_count:
            return CUT
        if number > limits.instances:
            return TOO_MANY
        if question.kind == "relation" and len(question.fields) != 2:
            return "in a relation without exactly two roles"
        return None


def _holds(ordered: list[int], value: int) -> bool:
    return bisect_left(ordered, value) < bisect_right(ordered, value)


class ExampleWindow(NamedTuple):
    example: Example
    shift: int
    """The window's text starts here in the row's."""
    own: range
    """The characters of the row's text that lie nearer to its middle than to its neighbours'."""
    held: frozenset[_Held] = frozenset()


class Document(NamedTuple):
    whole: Example
    windows: list[ExampleWindow]

    @classmethod
    def uncut(cls, example: Example) -> "Document":
        return cls(example, [ExampleWindow(example, 0, range(len(example.text)))])

    def lost_labels(self, limits: Limits) -> Iterator[tuple[str, str]]:
        if self.windows[0].example is self.whole:
            yield from self.whole.lost_labels(limits)
            return
        held = frozenset().union(*(window.held for window in self.windows))
        crowded = {label: reason for window in self.windows for reason, label in window.example.lost_labels(limits)}
        for question, (index, number, field, mention) in self.whole.mentions():
            label = f"{question.name}.{field}: {mention.text}"
            reason = self.whole.obstacle(question, 1, field, mention, limits)
            if reason in (None, CUT):
                reason = crowded.get(label) if (index, number, field, mention) in held else SPREAD
            if reason:
                yield reason, label

    def merge(self, answers: Sequence[list[Answer]]) -> list[Answer]:
        """Joins the answer to each question from those of each window."""
        if self.windows[0].example is self.whole:
            return answers[0]
        return [
            _merge(question, self.windows, parts)
            for question, *parts in zip(self.whole.questions, *answers, strict=True)
        ]


def cut(whole: Example, encode: Callable[[str, list[Question]], Example], overlap: int, most_words: int) -> Document:
    words, shift = whole.uncut, len(whole.choice_words)
    count = len(words.tokens) - (words.starts[-1] >= len(whole.text))  # Without the full stop that gliner2 adds.
    places = {
        key: [(first - shift, last - shift) for first, last in whole.spans(question, *key[2:])]
        for question, key in whole.mentions()
    }

    def text_of(first: int, stop: int) -> str:
        return whole.text[words.starts[first] : words.ends[stop - 1]]

    def width_at(first: int) -> int:
        trial = encode(text_of(first, min(first + most_words, count)), whole.questions)
        return min(most_words, max(len(trial.words.tokens) - 1, 1)) if trial.truncated else most_words

    windows, bounds = [], [0, *words.starts[1:count], len(whole.text)]
    for span, own in lay_windows(count, width_at, overlap):
        first, stop, start = span.start, span.stop, words.starts[span.start]
        inside = {key for key, spans in places.items() if any(first <= left and right < stop for left, right in spans)}
        questions, held = _restrict(whole.questions, inside, start)
        characters = range(bounds[own.start], bounds[own.stop])
        windows.append(ExampleWindow(encode(text_of(first, stop), questions), start, characters, held))
    return Document(whole, windows)


def _mentions(instance: Instance) -> Iterator[tuple[str, Mention]]:
    return ((field, mention) for field, mentions in instance.items() for mention in mentions)


def _restrict(questions: list[Question], inside: set[_Held], shift: int) -> tuple[list[Question], frozenset[_Held]]:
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


def _merge(question: Question, windows: Sequence[ExampleWindow], parts: Sequence[Answer]) -> Answer:
    if question.kind == "classification":
        labels = (each for part in parts for each in part if not isinstance(each, dict))
        surest = dict(sorted(labels, key=lambda each: each[1]))
        return sorted(surest.items(), key=lambda each: -each[1])[: None if question.multi_label else 1]
    found = [
        (window, with_spans_changed(each, partial(_shifted, window.shift)))
        for window, part in zip(windows, parts, strict=True)
        for each in part
    ]
    if question.kind != "entity":
        return list({_identity(instance): instance for _, instance in found}.values())
    merged: dict[str, list[Span]] = {field: [] for field in question.fields}
    for window, instance in found:
        for field, span in spans_in(instance):
            if span["start"] in window.own:
                merged[field].append(span)
    return [{**merged}]


def _identity(instance: Found) -> frozenset[object]:
    return frozenset((field, span.get("start"), span["text"]) for field, span in spans_in(instance))


def _shifted(shift: int, span: Span) -> Span:
    return span | {"start": span["start"] + shift, "end": span["end"] + shift}


def to_record(window: ExampleWindow, row: Row) -> Record:
    # `Schema` gives a window's questions their `record` again.
    questions = _QUESTIONS.dump_python(window.example.questions, mode="json", exclude={"__all__": {"record"}})
    return {STORED: [window.example.text, questions, sorted(row.labelled)]}


def from_record(record: dict[str, Any]) -> Row:
    text, questions, labelled = record[STORED]
    return Row(text, _QUESTIONS.validate_python(questions), frozenset(labelled))
