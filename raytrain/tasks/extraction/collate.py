"""From rows to the tensors of a micro-batch, with every target and index built here and not in the step.

One pass of the heads scores every span against the queries of its own row. A query is one field of one instance.
A row's spans are cut into tiles of equal size, and each tile is multiplied with its row's queries, so a short row
pays for one tile's rounding and not for the longest row.
"""

import sys
from collections.abc import Iterator, Sequence
from functools import lru_cache, partial
from itertools import accumulate, pairwise, zip_longest
from random import Random
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from raytrain.data.passes import Measure
from raytrain.errors import RowError
from raytrain.job import Job
from raytrain.models.encoder import encoder_positions
from raytrain.models.packing import Grid, Packed, indices, pack
from raytrain.tasks.contract import LONGER_TEXTS, Batch, Collator
from raytrain.tasks.extraction.gliner2_compat import Prompter, Source
from raytrain.tasks.extraction.guidance import Markers
from raytrain.tasks.extraction.needs import needs_of
from raytrain.tasks.extraction.questions import MAX_INSTANCES, Augmenter, Instance, Question, Row, Schema
from raytrain.tasks.extraction.windows import Document, Example, cut, to_record
from raytrain.tasks.lengths import length_for
from raytrain.tasks.long_rows import passes_over

Integers = NDArray[np.int64]
_TILE_SIZES = 2 ** np.arange(3, 13)
_PASSES_PER_SPAN = 4
"""Roughly how many times dearer a cell for a span is than a cell for a query."""
IGNORED, WRONG, RIGHT, RIGHT_FOR_A_ROLE = -1, 0, 1, 2
_NOWHERE = (sys.maxsize, 0)


class Asked(NamedTuple):
    """A question that is answered with spans."""

    row: int
    fields: int
    instances: int


class Queries(NamedTuple):
    """Queries stand instance by instance: all first instances, then all second ones, and so on."""

    fields: Tensor
    """The fields in order of falling instance count, so that each instance takes a prefix of them."""
    per_instance: list[int]
    instances: Grid
    """The queries of each instance of each question, for the counting layer that lets them attend."""


class SpanLayout(NamedTuple):
    queries: Queries
    first_words: Tensor
    """[tiles, tile size]"""
    last_words: Tensor
    tile_queries: Tensor
    """[tiles, the most queries of a row]"""


class Block(NamedTuple):
    """Where a question's scores lie in the [tiles * tile size, queries] matrix."""

    spans: slice
    queries: slice


@lru_cache(1024)
def valid_spans(words: int, max_width: int) -> NDArray[np.bool_]:
    """[words, widths]: whether the span ends within the text. A row's spans are its true cells, in order."""
    return np.arange(words)[:, None] + np.arange(max_width) < words


@lru_cache(1024)
def _first_spans(words: int, max_width: int) -> list[int]:
    """Where each word's spans begin among those of its row, and where the last word's end."""
    return list(accumulate((min(max_width, words - word) for word in range(words)), initial=0))


def lay_out(asked: Sequence[Asked], word_counts: Sequence[int], max_width: int) -> tuple[SpanLayout, list[Block]]:
    if not any(question.instances for question in asked):
        # The heads run on a stand-in, so that every parameter gets a gradient on every rank.
        return lay_out([Asked(0, 1, 1)], [1], 1)[0], [Block(slice(0), slice(0))] * len(asked)

    queries, question_queries = _order_queries(asked)
    row_queries: list[list[int]] = [[] for _ in word_counts]
    columns = []
    for question, own in zip(asked, question_queries, strict=True):
        start = len(row_queries[question.row])
        row_queries[question.row] += own.ravel().tolist()
        columns.append(slice(start, start + own.size))

    valid = [valid_spans(words if own else 0, max_width) for words, own in zip(word_counts, row_queries, strict=True)]
    span_counts = np.array(list(map(np.count_nonzero, valid)))
    width = max(map(len, row_queries))
    tile = _cheapest_tile(span_counts, width)
    tile_counts = -(-span_counts // tile)
    offsets = (np.cumsum(tile_counts) - tile_counts) * tile
    rows = [slice(offset, offset + count) for offset, count in zip(offsets.tolist(), span_counts.tolist(), strict=True)]

    first_words, last_words = np.zeros((2, tile_counts.sum() * tile), np.int64)
    padded_queries = np.zeros((len(word_counts), width), np.int64)
    first_word = 0
    for row, mask in enumerate(valid):
        starts, widths = np.nonzero(mask)
        first_words[rows[row]] = first_word + starts
        last_words[rows[row]] = first_word + starts + widths
        padded_queries[row, : len(row_queries[row])] = row_queries[row]
        first_word += word_counts[row]
    layout = SpanLayout(
        queries,
        indices(first_words.reshape(-1, tile)),
        indices(last_words.reshape(-1, tile)),
        indices(padded_queries.repeat(tile_counts, axis=0)),
    )
    return layout, [Block(rows[question.row], own) for question, own in zip(asked, columns, strict=True)]


def _order_queries(asked: Sequence[Asked]) -> tuple[Queries, list[Integers]]:
    """Also gives each question's queries, as [instances, fields]."""
    field_counts = [question.fields for question in asked]
    instances = np.repeat([question.instances for question in asked], field_counts)
    order = np.argsort(-instances, kind="stable")
    per_instance = (instances > np.arange(instances.max())[:, None]).sum(axis=1)
    first_queries = np.cumsum(per_instance) - per_instance
    places = np.argsort(order)
    ranks = (places[start:stop] for start, stop in pairwise(accumulate(field_counts, initial=0)))
    own = [first_queries[: question.instances, None] + rank for question, rank in zip(asked, ranks, strict=True)]
    sizes = [question.fields for question in asked for _ in range(question.instances)]
    grid = Grid.of(sizes, np.concatenate([queries.ravel() for queries in own]))
    return Queries(indices(order), per_instance.tolist(), grid), own


def _cheapest_tile(span_counts: Integers, queries: int) -> int:
    """Small tiles waste fewer spans, but each needs a copy of its row's queries."""
    sizes = np.append(_TILE_SIZES, span_counts.max())
    tiles = (-(-span_counts // sizes[:, None])).sum(axis=1)
    return int(sizes[np.argmin(tiles * (sizes * _PASSES_PER_SPAN + queries))])


class Inputs(NamedTuple):
    packed: Packed
    output_sizes: list[int]
    """`packed.outputs` holds the words' tokens, then the markers of fields, of counts and of class labels."""
    token_words: Tensor
    """The word that each of the words' tokens belongs to."""
    word_counts: list[int]
    asked: list[Asked]
    layout: SpanLayout
    span_targets: Tensor
    """[tiles, tile size, queries], of `IGNORED`, `WRONG` and so on."""
    count_targets: Tensor
    label_targets: Tensor
    markers: Markers


def augments(job: Job, source: Source) -> bool:
    """By default not for fresh heads, which learn several times sooner from one prompt, and have no skill to keep."""
    enabled = job.extraction.augment.enabled
    return (source.has_heads or job.extraction.like_gliner2) if enabled == "auto" else enabled


def in_passes(examples: list[Example], job: Job, rows: int) -> list[list[Example]]:
    return [examples[own] for own in passes_over([len(each.prompt.token_ids) for each in examples], job, rows)]


class ExtractionCollator(Collator[Row]):
    def __init__(self, job: Job, source: Source, prompter: Prompter, schema: Schema, *, training: bool) -> None:
        self._job = job
        self._settings = job.extraction
        self._positions = encoder_positions(source.encoder_config)
        self._max_length = job.model.max_length
        self._prompter = prompter
        self._max_width = source.max_width
        self._pools_tokens = source.token_pooling in ("mean", "max")
        self._pads = source.pads
        self._hidden_size = source.encoder_config.hidden_size
        self._schema = schema
        self._training = training
        self._guided = training and job.extraction.guided
        self._augments = augments(job, source)
        self._repeats_choices = source.is_boundary or (training and job.extraction.like_gliner2)

    def measure(self, row: Row) -> Measure:
        document = self._document(row)
        sizes = [len(window.example.prompt.token_ids) for window in document.windows]
        pieces = [to_record(window, row) for window in document.windows if len(sizes) > 1]
        return Measure(
            sum(sizes),
            any(window.example.truncated for window in document.windows),
            list(document.lost_labels(self._max_width)),
            list(_label_names(document.whole.questions)),
            windows=list(zip(pieces, sizes, strict=False)),
            needs=needs_of(document, self._max_length, self._max_width, self._positions),
        )

    def collate(self, rows: Sequence[Row], randoms: Sequence[Random] = ()) -> Batch:
        """Preparation has cut the training rows into windows. Any other row is cut here, and answered whole."""
        documents = [] if self._training else list(map(self._document, rows))
        if self._training:
            examples = [self._for_training(row, random) for row, random in zip_longest(rows, randoms)]
        else:
            examples = [window.example for document in documents for window in document.windows]
        lengths = [len(example.prompt.token_ids) for example in examples]
        passes = in_passes(examples, self._job, len(rows))
        inputs = [self._inputs(own, randoms, has_answers=any(row.labelled for row in rows)) for own in passes]
        padding = len(lengths) * max(lengths) - sum(lengths) if self._pads else 0
        return Batch(inputs[0], len(rows), len(rows), sum(lengths), padding, documents, inputs[1:])

    def _document(self, row: Row) -> Document:
        whole = self._encode(row.text, self._questions(row))
        if not whole.words.tokens:
            raise RowError(
                f"the schema prompt leaves no room for the text in model.max_length={self._max_length}; "
                f"{LONGER_TEXTS}, or ask each row only for the entity types it lists with extraction.unlisted=unknown"
            ).needing(length_for(2 * self._max_length, self._positions))
        if whole.truncated and (self._settings.windows or not self._training):
            return cut(whole, self._encode, self._settings.window_overlap, self._max_length)
        return Document.uncut(whole)

    def _questions(self, row: Row) -> list[Question]:
        return self._schema.for_training(row) if self._training else self._schema.for_evaluation(row)

    def _encode(self, text: str, questions: list[Question]) -> Example:
        with_choices = [question for question in questions if question.choices]
        if self._repeats_choices:
            with_choices = [question for question in with_choices for _ in question.instances or [{}]]
        choice_words = self._prompter.choice_words(with_choices)
        return Example.encode(self._prompter, text, questions, choice_words, self._max_length)

    def _for_training(self, row: Row, random: Random | None) -> Example:
        questions = self._schema.for_training(row, random)
        if random and self._augments:
            questions = Augmenter(self._settings.augment, random).vary(questions)
        example = self._encode(row.text, questions)
        if not example.truncated:
            return example
        # Chance must not cut more of the text than preparation has reported.
        return max(example, self._encode(row.text, self._questions(row)), key=lambda encoded: len(encoded.words.tokens))

    def _inputs(self, examples: Sequence[Example], randoms: Sequence[Random], *, has_answers: bool) -> object:
        token_rows = [example.prompt.token_ids for example in examples]
        words: list[range] = []
        field_markers: list[int] = []
        count_markers: list[int] = []
        label_markers: list[int] = []
        label_targets: list[bool] = []
        word_counts, asked, span_questions = [], [], []
        for row, (example, start) in enumerate(
            zip(examples, accumulate(map(len, token_rows), initial=0), strict=False)
        ):
            for question, (own, *fields) in zip(example.questions, example.prompt.markers, strict=True):
                if question.kind == "classification":
                    label_markers += [start + marker for marker in fields]
                    label_targets += [label in question.true_labels for label in question.fields]
                else:
                    field_markers += [start + marker for marker in fields]
                    count_markers.append(start + own)
                    asked.append(Asked(row, len(fields), self._instances(question) if has_answers else 0))
                    span_questions.append(question)
            has_spans = bool(asked) and asked[-1].row == row
            word_counts.append(example.word_count if has_spans else 0)
            words += self._word_tokens(example, start) if has_spans else ()
        if not asked:  # What the layout's stand-in points at.
            words, field_markers, word_counts = [range(1)], [0], [1]

        layout, blocks = lay_out(asked, word_counts, self._max_width)
        span_targets = np.full((layout.first_words.numel(), layout.tile_queries.shape[1]), IGNORED, np.int8)
        for question, (row, _, instances), block in zip(span_questions, asked, blocks, strict=True):
            if instances:
                span_targets[block] = self._span_targets(examples[row], question, randoms[row] if randoms else None)

        outputs = [[token for word in words for token in word], field_markers, count_markers, label_markers]
        return Inputs(
            pack(token_rows, np.concatenate(outputs)),
            list(map(len, outputs)),
            indices(np.repeat(np.arange(len(words)), list(map(len, words)))),
            word_counts,
            asked,
            layout,
            torch.from_numpy(span_targets).unflatten(0, layout.first_words.shape),
            indices(list(map(self._count_target, span_questions))),
            torch.tensor(label_targets, dtype=torch.float32),
            Markers.of([example.questions for example in examples if self._guided], self._hidden_size),
        )

    def _instances(self, question: Question) -> int:
        """How many are trained. Those that the text lacks have no right span.

        A new count head learns only the most usual count, so the spans' scores must say which instances there are.
        """
        settings = self._settings
        least = {"relation": settings.relation_instances, "structure": settings.structure_instances}.get(
            question.kind, 1
        )
        return min(max(len(question.instances), 0 if settings.like_gliner2 else least), MAX_INSTANCES)

    def _word_tokens(self, example: Example, start: int) -> list[range]:
        bounds = pairwise([*example.prompt.word_positions, len(example.prompt.token_ids)])
        if self._pools_tokens:
            return [range(start + first, start + max(stop, first + 1)) for first, stop in bounds]
        return [range(start + first, start + first + 1) for first, _ in bounds]

    def _span_targets(self, example: Example, question: Question, random: Random | None) -> NDArray[np.int8]:
        """[spans, instances * fields]"""
        instances = question.instances[:MAX_INSTANCES]
        if len(instances) > 1 and not self._settings.like_gliner2:  # The model cannot know the file's order.
            instances = sorted(instances, key=partial(_first_places, example, question))
        right = RIGHT_FOR_A_ROLE if question.kind == "relation" else RIGHT
        words, fields = example.word_count, question.fields
        first_spans = _first_spans(words, self._max_width)
        targets = np.zeros((first_spans[-1], self._instances(question) * len(fields)), np.int8)
        for number, instance in enumerate(instances):
            for column, field in enumerate(fields, number * len(fields)):
                for mention in instance.get(field, ()):
                    for first, last in example.spans(question, field, mention):
                        if last < words and 0 <= last - first < self._max_width:
                            targets[first_spans[first] + last - first, column] = right
        if random and self._settings.drop_negative_spans:
            draws = np.random.default_rng(random.getrandbits(64)).random(targets.shape, np.float32)
            # WRONG is 0 and IGNORED -1. A mask as an index would take several times as long.
            targets -= (draws < self._settings.drop_negative_spans) & (targets == WRONG)
        return targets

    def _count_target(self, question: Question) -> int:
        # gliner2 trains neither count, yet its decoder finds nothing where the count comes out as 0.
        if self._settings.like_gliner2 and (question.kind == "entity" or not question.instances):
            return IGNORED
        return self._instances(question)


def _first_places(example: Example, question: Question, instance: Instance) -> list[tuple[int, int]]:
    return [
        min(
            (span for each in instance.get(field, ()) for span in example.spans(question, field, each)),
            default=_NOWHERE,
        )
        for field in question.fields
    ]


def _label_names(questions: Sequence[Question]) -> Iterator[str]:
    for question in questions:
        yield from (f"{question.name}.{label}" for label in question.true_labels)
        for instance in question.instances:
            yield from (f"{question.name}.{field}" for field, mentions in instance.items() for _ in mentions)
