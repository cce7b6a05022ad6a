"""Searching all passages for a batch of queries: to score a model, and to mine hard negatives."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from raytrain.tasks.embedding.losses import Similarity
from raytrain.tasks.outcome import Counts, Mistake, Outcome
from raytrain.tasks.retrieval import scores
from raytrain.tasks.retrieval.rows import Row

_SIMILARITIES_AT_ONCE = 2**24


class Index:
    def __init__(self, rows: Iterable[Row], texts: list[str], vectors: Tensor, similarity: Similarity) -> None:
        self._texts, self._similarity = texts, similarity
        self._vectors = {size: similarity.cut(vectors, size) for size in similarity.sizes}
        self._places = {text.strip(): place for place, text in enumerate(texts)}
        self._answers = defaultdict[str, set[int]](set)
        for row in rows:
            self._answers[_query(row)].update(self._places_of(row.positives))

    def _places_of(self, texts: Iterable[str]) -> list[int]:
        return [self._places[text.strip()] for text in texts]

    def _similarities(self, rows: Sequence[Row], queries: Tensor, size: int) -> Iterator[Tensor]:
        """A query that is also among the passages does not find itself, unless that is its answer."""
        parts = self._similarity.cut(queries, size).split(max(_SIMILARITIES_AT_ONCE // len(self._texts), 1))
        found = (each for part in parts for each in part @ self._vectors[size].T)
        for row, own in zip(rows, found, strict=True):
            if (itself := self._places.get(_query(row))) is not None and itself not in self._answers[_query(row)]:
                own[itself] = -torch.inf
            yield own

    def judge(self, rows: Sequence[Row], queries: Tensor) -> tuple[Tensor, list[Outcome]]:
        """The loss is that of training, with every passage in the step."""
        sizes, loss, outcomes = self._similarity.sizes, queries.new_zeros(()), []
        for row, *by_size in zip(rows, *(self._similarities(rows, queries, size) for size in sizes), strict=True):
            places, answers = self._places_of(row.positives), [*self._answers[_query(row)]]
            shown, best = row.query or row.passages[0], int(by_size[0].argmax())
            if not places:
                outcomes.append(Outcome(shown, self._texts[best], Counts()))
                continue
            ranks = {}
            for size, found in zip(sizes, by_size, strict=True):
                own, found[answers] = found[places], -torch.inf
                loss += ((self._similarity.scale * (found - own[:, None])).logsumexp(1)).logaddexp(own * 0).sum()
                ranks[size] = (found >= own[:, None]).sum(1).tolist()  # A tie counts against the answer.
            rank = min(ranks[sizes[0]]) + 1
            mistake = None if best in answers else Mistake(rank, row.positives, [self._texts[best]])
            value = (places, ranks, len(self._texts))
            outcomes.append(Outcome(shown, self._texts[best], Counts(), {"rank": rank}, mistake, value, _query(row)))
        return loss, outcomes

    def negatives(self, rows: Sequence[Row], queries: Tensor, count: int, margin: float | None) -> Iterator[list[str]]:
        """Yields each row's most similar passages that answer no row with its query."""
        for row, found in zip(rows, self._similarities(rows, queries, self._similarity.sizes[0]), strict=True):
            if row.scored or not row.positives:
                yield []
                continue
            least = found[self._places_of(row.positives)].min()
            if margin is not None:
                found[found > least - margin * least.abs()] = -torch.inf
            found[[*self._answers[_query(row)], *self._places_of(row.passages)]] = -torch.inf
            best, places = found.topk(min(count, len(found)))
            yield [self._texts[place] for place in places[best > -torch.inf].tolist()]


def _query(row: Row) -> str:
    return (row.query or "").strip()


def search_scores(queries: Sequence[Sequence[Any]]) -> dict[str, float]:
    """From the `value`s of each query's outcomes. Those count only the wrong passages before each answer."""
    return scores.means(list(map(_scores_of, queries))) | {"passages": queries[0][0][2]}


def _scores_of(values: Sequence[Any]) -> dict[str, float]:
    found: dict[str, float] = {}
    for size in values[0][1]:
        wrong = {place: each for places, ranks, _ in values for place, each in zip(places, ranks[size], strict=True)}
        ranks = [before + place for place, before in enumerate(sorted(wrong.values()), 1)]
        ndcg = scores.ndcg(dict.fromkeys(ranks, 1.0))
        if found:
            found[f"ndcg_at_10_of_{size}"] = ndcg
        else:
            found = {"ndcg_at_10": ndcg, "mrr": scores.reciprocal_rank(ranks), "recall_at_10": scores.recall(ranks)}
    return found
