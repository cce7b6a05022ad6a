"""Scores of one query's ranking. Ranks count from 1."""

import math
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean

TOP = 10


def ndcg(gains: Mapping[int, float]) -> float:
    """`gains` has what each passage is worth, by its rank."""
    best = _discounted(enumerate(sorted(gains.values(), reverse=True), 1))
    return _discounted(gains.items()) / best if best else 0.0


def _discounted(gains: Iterable[tuple[int, float]]) -> float:
    return sum(gain / math.log2(rank + 1) for rank, gain in gains if rank <= TOP)


def reciprocal_rank(relevant: Sequence[int]) -> float:
    """Here and below, `relevant` has the ranks of the relevant passages, in order."""
    return 1 / relevant[0] if relevant and relevant[0] <= TOP else 0.0


def recall(relevant: Sequence[int]) -> float:
    return fmean(rank <= TOP for rank in relevant)


def average_precision(relevant: Sequence[int]) -> float:
    return fmean(found / rank for found, rank in enumerate(relevant, 1)) if relevant else 0.0


def means(queries: Sequence[Mapping[str, float]]) -> dict[str, float]:
    return {name: fmean(each[name] for each in queries) for name in queries[0]} | {"queries": len(queries)}
