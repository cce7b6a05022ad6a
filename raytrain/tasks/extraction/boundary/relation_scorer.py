"""Proposing pairs of spans for each relation type, and scoring them."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from raytrain.models.encoder import Adopting
from raytrain.models.kernels import linear
from raytrain.models.packing import select
from raytrain.tasks.extraction.boundary.collate import Layout, Relations
from raytrain.tasks.extraction.boundary.mentions import Candidates
from raytrain.tasks.extraction.gliner2_compat import HeadSettings


class Pairs(NamedTuple):
    relations: Tensor
    spans: Tensor
    """[pairs, 4]: the head's start and end, then the tail's."""

    @classmethod
    def of(cls, numbers: Tensor, boundaries: int) -> "Pairs":
        digits = numbers[:, None] // boundaries ** torch.arange(4, -1, -1, device=numbers.device)
        return cls(digits[:, 0], digits[:, 1:] % boundaries)


@torch.no_grad()
def propose(
    candidates: Candidates, relations: Relations, width: int, settings: HeadSettings, least_chance: float
) -> tuple[Tensor, Tensor]:
    """Returns the numbers of each type's likeliest pairs, and the chances of each one's head and tail."""
    keys = (candidates.spans[..., 0] * width + candidates.spans[..., 1]).expand_as(candidates.logits)
    roles = []
    caps = settings.relation_heads_per_type, settings.relation_tails_per_type
    for queries, most in zip(relations.roles.T, caps, strict=True):
        own = relations.rows, queries
        chances = candidates.logits[own].sigmoid()
        likely = candidates.filled[own] & (chances >= least_chance)
        best = chances.masked_fill(~likely, -1).topk(min(most, chances.shape[1]))
        roles.append((best.values, keys[own].gather(1, best.indices)))
    (heads, head_keys), (tails, tail_keys) = roles
    possible = (heads[:, :, None] >= 0) & (tails[:, None] >= 0) & (head_keys[:, :, None] != tail_keys[:, None])
    joint = (heads[:, :, None] * tails[:, None]).masked_fill_(~possible, -1).flatten(1)
    best = joint.topk(min(settings.relation_pair_cap, joint.shape[1]))
    types, ranks = (best.values >= 0).nonzero().unbind(1)
    cells = best.indices[types, ranks]
    head, tail = (types, cells // tails.shape[1]), (types, cells % tails.shape[1])
    return (types * width**2 + head_keys[head]) * width**2 + tail_keys[tail], torch.stack([heads[head], tails[tail]], 1)


class RelationScorer(Adopting):
    def __init__(self, original: torch.nn.Module, settings: HeadSettings, *, learns_distance: bool) -> None:
        super().__init__(original)
        self._settings, self._learns_distance = settings, learns_distance

    def forward(self, words: Tensor, queries: Tensor, pairs: Pairs, relations: Relations, layout: Layout) -> Any:
        """Each linear layer is applied to the words and the types before they are paired."""
        size, (first, activation, dropout, last) = words.shape[1], self.mlp
        roles = select(queries, layout.queries.items[relations.rows[:, None], relations.roles])
        types = roles.flatten(1) if self._settings.directional_relation_states else roles.mean(1)
        of_words, of_types, of_places = first.weight.split([4 * size, types.shape[1], 2], 1)
        rows, (head, head_end, tail, tail_end) = relations.rows[pairs.relations], pairs.spans.unbind(1)

        # gliner2 divides by the longest text of its batch. This is its answer for one text.
        distance = (tail - head).abs() / layout.words.filled.sum(1)[rows]
        places = torch.stack([(tail - head).sign(), distance], 1).to(of_places.dtype)
        if not self._learns_distance:  # Its weights then stay at 0, and gliner2 answers alike in any batch.
            of_places = torch.stack([of_places[:, 0], of_places[:, 1].detach()], 1)
        hidden = functional.linear(places, of_places) + select(linear(types, of_types, first.bias), pairs.relations)
        for weight, word in zip(of_words.chunk(4, 1), (head, head_end - 1, tail, tail_end - 1), strict=True):
            hidden = hidden.add_(select(linear(words, weight.contiguous()), layout.words.items[rows, word]))
        logits: Tensor = last(dropout(activation(hidden)))[:, 0].float()
        if not self._settings.relation_biaffine_content:
            return logits

        def mean(projected: Tensor, start: Tensor, end: Tensor) -> Tensor:
            sums = functional.pad(layout.words.pad(projected).float().cumsum(1), (0, 0, 1, 0))
            offsets, sums = rows * sums.shape[1], sums.flatten(0, 1)
            return (select(sums, offsets + end) - select(sums, offsets + start)) / (end - start)[:, None]

        heads = mean(self.head_content_projection(words), head, head_end)
        tails = mean(self.tail_content_projection(words), tail, tail_end)
        gates = select(self.relation_content_gate(types).sigmoid() * size**-0.5, pairs.relations)
        of_heads, of_tails, of_types = self.content_linear.weight[0].split([size, size, types.shape[1]])
        biases = select((types * of_types).sum(1) + self.content_linear.bias, pairs.relations)
        return logits + (heads * (gates * tails + of_heads) + tails * of_tails).sum(1) + biases
