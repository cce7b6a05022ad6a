"""Where each span and each query of a micro-batch lies in the matrix of their scores.

One pass of the heads scores every span against the queries of its own row. A query is one field of one instance.
A row's spans are cut into tiles of equal size, and each tile is multiplied with its row's queries, so a short row
pays for one tile's rounding and not for the longest row.
"""

from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from raytrain.models.packing import Grid, indices

Integers = NDArray[np.int64]
_TILE_SIZES = 2 ** np.arange(3, 13)
_PASSES_PER_SPAN = 4
"""A cell for a span is about so many times dearer than a cell for a query."""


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
    """[tiles, tile size]: the first word of each span."""
    last_words: Tensor
    tile_queries: Tensor
    """[tiles, the most queries of a row]: the queries that each tile is scored against."""


class Block(NamedTuple):
    """Says where a question's scores lie in the [tiles * tile size, queries] matrix."""

    spans: slice
    queries: slice


@lru_cache(1024)
def valid_spans(words: int, max_width: int) -> NDArray[np.bool_]:
    """[words, widths]: whether the span ends within the text. A row's spans are its true cells, in order."""
    return np.arange(words)[:, None] + np.arange(max_width) < words


@lru_cache(1024)
def span_starts(words: int, max_width: int) -> list[int]:
    """Lists where each word's spans begin among those of its row, and where the last word's end."""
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
