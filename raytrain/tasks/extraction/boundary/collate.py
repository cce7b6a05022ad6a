"""The boundary model's targets, indices and random draws, built here and not in the step.

A text of n words has n + 1 boundaries, and a span is a start and an end among them. A query is an entity type, a field
or a role. Only the rows that are asked for spans have a place in these tensors.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import accumulate, permutations, product
from random import Random
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from raytrain.models.packing import Grid, Packed, indices, pack
from raytrain.tasks.extraction.boundary.records import is_scalar
from raytrain.tasks.extraction.collate import ExtractionCollator, Prompts
from raytrain.tasks.extraction.windows import Example
from raytrain.tasks.spans.rows import Question

Span = tuple[int, int]
_Placed = list[list[list[Span]]]
"""A question's spans, for each instance and each field."""
_MOST_MENTIONS = 256
"""A pool grows with the square of this."""
_WRONG_PAIRS = 48


class Layout(NamedTuple):
    words: Grid
    boundaries: Packed
    sides: Tensor
    """[2, boundaries]: the word before and after each. The number of words stands for a text's beginning or end."""
    queries: Grid
    query_counts: list[int]


class Gold(NamedTuple):
    spans: Tensor
    """[rows, spans, 2]: each row's distinct ones, in order."""
    of_queries: Tensor
    """[rows, queries, spans]: whether the span answers the query."""
    marginals: Tensor
    """[3, rows, queries, boundaries]: whether such a span starts there, ends there, or holds the next word."""
    span_draws: Tensor
    """Uniform numbers like `of_queries`, which decide whether a span joins the candidates."""
    query_draws: Tensor
    """[rows, queries]: these pick the queries without an answer that count."""


class Relations(NamedTuple):
    """A pair is a number, from its relation and its four boundaries: see `pair_shape`."""

    rows: Tensor
    roles: Tensor
    """[relations, 2]: the queries of the head and the tail within the row."""
    gold: Tensor
    taught: Tensor
    """The pairs that are trained on, whether or not the model proposes them."""


class RecordGroup(NamedTuple):
    """A structure whose instances are told apart."""

    row: int
    first_query: int
    mode: str
    anchor: int
    scalar: Tensor
    """[fields]: whether it has one value at most."""
    gold: Tensor
    """[instances, fields, spans]: which of the row's gold spans are its values."""


class Choices(NamedTuple):
    """The fields that choose among words before the text."""

    rows: Tensor
    queries: Tensor
    offered: Tensor
    """[fields, words]"""


class BoundaryInputs(NamedTuple):
    prompts: Prompts
    layout: Layout
    gold: Gold
    relations: Relations
    records: list[RecordGroup]
    label_shares: Tensor
    """For each class label, 1 over the number of labels in its row."""
    has_spans: bool
    choices: Choices | None


class _Row(NamedTuple):
    words: int
    questions: list[tuple[Question, int, _Placed]]
    """Each has its first query."""
    queries: int
    spans: dict[Span, int]
    """Numbers the distinct gold spans."""
    random: Random | None


def pair_shape(relations: int, boundaries: int) -> tuple[int, ...]:
    return max(relations, 1), *[boundaries] * 4


class BoundaryCollator(ExtractionCollator):
    def _needs(self, window: Example) -> Counter[str]:
        row = self._row(window, None)
        pairs = (len(_pairs(placed)) for question, _, placed in row.questions if _is_pair(question))
        # gliner2 scores a field's choices inside the pool, which has six places for each mention.
        choices = (len(each) / 6 for question in window.questions for each in question.choices.values())
        wanted = min(math.ceil(1.5 * max([len(row.spans), *pairs, *choices])), _MOST_MENTIONS)
        return Counter({"extraction.max_mentions": wanted} if wanted > self.source.own_limits.mentions else {})

    def _inputs(self, examples: Sequence[Example], randoms: Sequence[Random], *, has_answers: bool) -> BoundaryInputs:
        own: Sequence[Random | None] = randoms or [None] * len(examples)
        asked = [self._row(each, random) for each, random in zip(examples, own, strict=True) if each.span_questions]
        rows = asked or [_Row(1, [], 1, {}, None)]
        labels = [sum(len(each.fields) for each in row.questions if each.kind == "classification") for row in examples]
        gold = _gold(rows)
        return BoundaryInputs(
            self._prompts(examples),
            _layout(rows),
            gold,
            self._relations(rows),
            _records(rows, gold.spans.shape[1]),
            torch.tensor([1 / count for count in labels for _ in range(count)]),
            bool(asked),
            None if self.training else _choices([each for each in examples if each.span_questions]),
        )

    def _row(self, example: Example, random: Random | None) -> _Row:
        questions = example.span_questions
        *firsts, queries = accumulate((len(question.fields) for question in questions), initial=0)
        placed = self._placed(example)
        spans = sorted({span for own in placed for instance in own for field in instance for span in field})
        numbers = {span: number for number, span in enumerate(spans)}
        return _Row(example.word_count, list(zip(questions, firsts, placed, strict=True)), queries, numbers, random)

    def _placed(self, example: Example) -> list[_Placed]:
        """A mention without offsets stands wherever its words do, but "York" is not meant in "New York"."""
        found: dict[tuple[int, int, int], list[list[Span]]] = defaultdict(list)
        for at, question in enumerate(example.span_questions):
            for number, instance in enumerate(question.instances):
                for column, field in enumerate(question.fields):
                    for mention in instance.get(field, ()):
                        places = example.spans(question, field, mention)
                        spans = [(first, last + 1) for first, last in places if first <= last < example.word_count]
                        found[at, number, column].append(spans)
        every = {span for mentions in found.values() for spans in mentions for span in spans if span[1] > span[0] + 1}

        def meant(question: Question, field: str, mentions: list[list[Span]]) -> list[Span]:
            if self.job.extraction.like_gliner2:
                own = [span for spans in mentions for span in spans]
                return _outside(own, own) if question.kind == "entity" else own
            # Each place of an anchor would begin an instance.
            most = 1 if field == (question.record or {}).get("anchor") else None
            kept = (spans if len(spans) < 2 else (_outside(spans, every) or spans)[:most] for spans in mentions)
            return [span for spans in kept for span in spans]

        return [
            [
                [meant(each, field, found.get((at, number, column), [])) for column, field in enumerate(each.fields)]
                for number in range(len(each.instances))
            ]
            for at, each in enumerate(example.span_questions)
        ]

    def _relations(self, rows: Sequence[_Row]) -> Relations:
        """A model proposes pairs only of spans that it finds likely, and a new one finds none."""
        settings = self.job.extraction
        teaches = self.training and not settings.like_gliner2
        places: list[tuple[int, int, int]] = []
        gold: list[tuple[int, ...]] = []
        taught: list[tuple[int, ...]] = []
        for number, row in enumerate(rows):
            own = [(first, _pairs(placed)) for question, first, placed in row.questions if _is_pair(question)]
            others = _other_pairs(row, [each for _, pairs in own for each in pairs]) if own and settings.guided else []
            for first, pairs in own:
                gold += [(len(places), *head, *tail) for head, tail in pairs]
                taught += [(len(places), *head, *tail) for head, tail in (*pairs, *others) if teaches]
                places.append((number, first, first + 1))
        shape, table = pair_shape(len(places), max(row.words for row in rows) + 1), indices(places).view(-1, 3)
        numbered = (
            np.ravel_multi_index(tuple(np.array(each, np.int64).reshape(-1, 5).T), shape) for each in (gold, taught)
        )
        return Relations(table[:, 0].clone(), table[:, 1:].clone(), *map(indices, numbered))


def _outside(spans: list[Span], others: Sequence[Span] | set[Span]) -> list[Span]:
    return [own for own in spans if not any(each[0] <= own[0] and own[1] <= each[1] and each != own for each in others)]


def _is_pair(question: Question) -> bool:
    return question.kind == "relation" and len(question.fields) > 1


def _pairs(placed: _Placed) -> list[tuple[Span, Span]]:
    return [pair for heads, tails, *_ in placed for pair in product(heads, tails) if pair[0] != pair[1]]


def _other_pairs(row: _Row, related: list[tuple[Span, Span]]) -> list[tuple[Span, ...]]:
    """Lists the pairs that every relation type is taught on: the related ones both ways, and some of the rest."""
    rest = list(permutations(row.spans, 2))
    drawn = row.random.sample(rest, _WRONG_PAIRS) if row.random and len(rest) > _WRONG_PAIRS else rest[:_WRONG_PAIRS]
    return [*related, *(pair[::-1] for pair in related), *drawn]


def _layout(rows: Sequence[_Row]) -> Layout:
    counts, queries = [row.words for row in rows], [row.queries for row in rows]
    *firsts, edge = accumulate(counts, initial=0)
    words = [range(first, first + count) for first, count in zip(firsts, counts, strict=True)]
    sides = [each for own in words for each in (edge, *own)], [each for own in words for each in (*own, edge)]
    boundaries = pack([np.zeros(count + 1, np.int64) for count in counts], ())
    return Layout(Grid.of(counts), boundaries, indices(sides), Grid.of(queries), queries)


def _gold(rows: Sequence[_Row]) -> Gold:
    queries, width = max(row.queries for row in rows), max(1, *(len(row.spans) for row in rows))
    spans, of_queries = np.zeros((len(rows), width, 2), np.int64), np.zeros((len(rows), queries, width), bool)
    marginals = np.zeros((3, len(rows), queries, max(row.words for row in rows) + 1), bool)
    draws = np.zeros((len(rows), queries, width + 1), np.float32)
    for number, row in enumerate(rows):
        spans[number, : len(row.spans)] = np.reshape(list(row.spans), (-1, 2))
        for _, first, placed in row.questions:
            for query, own in (each for instance in placed for each in enumerate(instance, first)):
                for start, end in own:
                    of_queries[number, query, row.spans[start, end]] = True
                    marginals[0, number, query, start] = marginals[1, number, query, end] = True
                    marginals[2, number, query, start:end] = True
        if row.random:
            size = row.queries, len(row.spans) + 1
            draws[number, : size[0], : size[1]] = np.random.default_rng(row.random.getrandbits(64)).random(size)
    parts: list[NDArray[np.generic]] = [spans, of_queries, marginals, draws[..., 1:].copy(), draws[..., 0].copy()]
    return Gold(*map(torch.from_numpy, parts))


def _records(rows: Sequence[_Row], width: int) -> list[RecordGroup]:
    groups = []
    for number, row in enumerate(rows):
        for question, first, placed in row.questions:
            if not (record := question.record):
                continue
            gold = np.zeros((len(placed), len(question.fields), width), bool)
            for values, instance in zip(gold, placed, strict=True):
                for own, spans in zip(values, instance, strict=True):
                    own[[row.spans[span] for span in spans]] = True
            anchor = question.fields.index(record["anchor"]) if record.get("anchor") else 0
            scalar = torch.tensor([is_scalar(record, field) for field in question.fields])
            groups.append(RecordGroup(number, first, record["mode"], anchor, scalar, torch.from_numpy(gold)))
    return groups


def _choices(examples: Sequence[Example]) -> Choices | None:
    places, width = [], max((len(example.choice_words) for example in examples), default=0)
    for row, example in enumerate(examples):
        words = [word.lower() for word in example.choice_words]
        offers = (question.choices.get(field) for question in example.span_questions for field in question.fields)
        for query, choices in enumerate(offers):
            if choices:
                places.append((row, query, np.isin(range(width), [words.index(each.lower()) for each in choices])))
    return Choices(*(torch.from_numpy(np.array(each)) for each in zip(*places, strict=True))) if places else None
