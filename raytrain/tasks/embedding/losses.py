"""The two losses of an embedding model. Each is over the texts of all workers, and gives this worker's part."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from raytrain.tasks.contract import Step
from raytrain.tasks.embedding.embedding_model import KEY, LABEL, OWNER, QUERY_KEY


class Similarity(NamedTuple):
    sizes: Sequence[int]
    """The whole vector's, and then those that it is also trained and scored at."""
    by_cosine: bool
    scale: float

    def cut(self, vectors: Tensor, size: int) -> Tensor:
        """Returns vectors whose dot product is their similarity at this size."""
        return functional.normalize(vectors[:, :size]) if self.by_cosine else vectors[:, :size]


def _pairs(vectors: Tensor, facts: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """For each passage: its query's vector, its own, its facts and its label."""
    places = facts[:, OWNER].nonzero()[:, 0]
    facts = facts[places]
    return vectors[places - facts[:, OWNER]], vectors[places], facts, _labels(facts)


def _labels(facts: Tensor) -> Tensor:
    return facts[:, LABEL].contiguous().view(torch.float64)


def in_batch_loss(similarity: Similarity, step: Step, vectors: Tensor, facts: Tensor) -> Tensor:
    """Each query must pick each of its positives among all passages, but for its other positives and itself."""
    queries, passages, facts, labels = _pairs(vectors, facts)
    (passages, own), (all_facts, _) = step.gather(passages), step.gather(facts)
    asked = labels.nonzero()[:, 0]
    targets, keys = own.start + asked, facts[asked, QUERY_KEY, None]
    distinct, texts = all_facts[:, KEY].unique(return_inverse=True)
    answers = (keys == all_facts[:, QUERY_KEY]) & (_labels(all_facts) > 0)
    is_answer = vectors.new_zeros(len(asked), len(distinct)).index_add_(1, texts, answers.float())[:, texts] > 0
    hidden = (is_answer | (keys == all_facts[:, KEY])).scatter(1, targets[:, None], False)

    def loss_at(size: int) -> Tensor:
        logits = similarity.scale * similarity.cut(queries[asked], size) @ similarity.cut(passages, size).T
        return functional.cross_entropy(logits.masked_fill(hidden, -torch.inf), targets, reduction="sum")

    return torch.stack(list(map(loss_at, similarity.sizes))).sum() / step.loss_units


def order_loss(similarity: Similarity, step: Step, vectors: Tensor, facts: Tensor) -> Tensor:
    """Of any two pairs, the one with the higher score must be the more similar."""
    queries, passages, _, labels = _pairs(vectors, facts)
    sizes, cut = similarity.sizes, similarity.cut
    found, _ = step.gather(torch.stack([(cut(queries, size) * cut(passages, size)).sum(1) for size in sizes], 1))
    all_labels, _ = step.gather(labels)
    losses = [cosent(similarity.scale * each, all_labels) for each in found.unbind(1)]
    return torch.stack(losses).sum() * (len(labels) / step.loss_units)


def cosent(logits: Tensor, labels: Tensor) -> Tensor:
    """Su's CoSENT: the log of 1 plus the sum of `exp(a - b)` over all logits a and b whose labels have a below b."""
    labels, order = labels.sort(stable=True)
    logits = logits[order]
    lower = torch.searchsorted(labels, labels)
    terms = logits.logcumsumexp(0)[lower - 1] - logits
    return functional.pad(terms.masked_fill(lower == 0, -torch.inf), (0, 1)).logsumexp(0)
