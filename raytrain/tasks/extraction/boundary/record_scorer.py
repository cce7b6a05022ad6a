"""Forming a structure's instances: which seeds begin one, and which candidate each of its fields takes.

Few rows have a structure that repeats, so each is done by itself. No submodule is called, since ranks differ in that.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from raytrain.models.encoder import Adopting
from raytrain.tasks.extraction.boundary.collate import RecordGroup
from raytrain.tasks.extraction.boundary.loss import binary_loss
from raytrain.tasks.extraction.boundary.mentions import Candidates
from raytrain.tasks.extraction.gliner2_compat import MASKED, HeadSettings, RecordScores, best_assignment


class _Group(NamedTuple):
    seeds: Tensor
    """[seeds, record size]"""
    seed_logits: Tensor
    seed_spans: Tensor
    fields: Tensor
    """[fields, record size]"""
    values: Tensor
    """[fields or 1, 1 + candidates, record size], where the first stands for no value."""
    spans: Tensor
    filled: Tensor
    """[fields, candidates]"""

    def logits(self, seeds: Tensor) -> Tensor:
        """Returns [seeds, fields, 1 + candidates]."""
        logits = torch.einsum("sd,fcd->sfc", seeds, self.values) + (self.fields[:, None] * self.values).sum(-1)
        return logits.float().masked_fill(~functional.pad(self.filled, (1, 0), value=True), MASKED)


class RecordScorer(Adopting):
    def __init__(self, original: nn.Module, settings: HeadSettings, *, sums: bool, own_seeds: bool) -> None:
        """With `own_seeds`, an instance begins at one of its own values, and not at any span that happens to fit."""
        super().__init__(original)
        self._settings, self._sums, self._own_seeds = settings, sums, own_seeds

    def forward(
        self,
        halves: Tensor,
        queries: Tensor,
        candidates: Candidates,
        asked: Sequence[RecordGroup],
        gold: Tensor,
        predict: bool,
    ) -> tuple[Tensor, list[RecordScores]]:
        """Returns the loss of the seeds and that of the fields, and if asked the scores."""
        # Sharded ranks must all see a gradient reach each input.
        total = (halves.sum() + queries.sum()).float().expand(2) * 0
        rows, scores = list(zip(halves, queries, strict=True)), []
        terms: dict[int, list[tuple[Tensor, Tensor]]] = defaultdict(list)
        for each in asked:
            group = self._group(each, *rows[each.row], candidates)
            terms[each.row].append(self._losses(group, each, gold[each.row]))
            if predict:
                found = group.seed_logits, group.seed_spans, group.logits(group.seeds)
                scores.append(RecordScores(*found, group.spans.expand(len(group.filled), -1, -1), group.filled))
        for own in terms.values():
            losses = map(torch.cat, zip(*own, strict=True))
            total = total + torch.stack([each.sum() / (1 if self._sums else max(len(each), 1)) for each in losses])
        return total * self._settings.record_loss_weight, scores

    def _group(self, asked: RecordGroup, halves: Tensor, queries: Tensor, candidates: Candidates) -> _Group:
        own = slice(asked.first_query, asked.first_query + len(asked.scalar))
        is_shared, filled = candidates.spans.shape[1] == 1, candidates.filled[asked.row, own]
        spans = candidates.spans[asked.row] if is_shared else candidates.spans[asked.row, own]
        size = int(filled.sum(1).max())  # The real candidates come first.
        spans, filled = spans[:, :size], filled[:, :size]
        states = halves[0][spans[..., 0]] + halves[1][spans[..., 1]]
        if asked.mode == "natural":
            real, pool = filled[asked.anchor], 0 if is_shared else asked.anchor
            seeds, seed_spans = states[pool][real], spans[pool][real]
            seed_logits = candidates.logits[asked.row, asked.first_query + asked.anchor, :size][real]
        else:
            seeds, seed_spans = states[filled[: len(states)]], spans[filled[: len(states)]]
            if asked.mode == "anchorless":
                slots = self.instance_embed
                scores = _applied(self.q_proj, slots) @ _applied(self.k_proj, seeds).T / self._settings.record_dim**0.5
                seeds = slots + scores.softmax(-1) @ _applied(self.v_proj, seeds)
            seed_logits = _applied(self.latent_seed_head if asked.mode == "latent" else self.object_head, seeds)[:, 0]
        values = _applied(self.cand_proj, states)
        values = torch.cat([self.null_embed.to(values.dtype).expand(len(values), 1, -1), values], 1)
        fields = _applied(self.field_proj, queries[own])
        return _Group(_applied(self.inst_proj, seeds), seed_logits.float(), seed_spans, fields, values, spans, filled)

    def _losses(self, group: _Group, asked: RecordGroup, gold: Tensor) -> tuple[Tensor, Tensor]:
        """Returns that of each seed, unless an anchor's own score says whether it is one, and of each instance."""
        same = (group.spans[:, :, None] == gold).all(-1)
        right = (same & asked.gold[:, :, None]).any(-1) & group.filled
        targets = torch.cat([~right.any(-1, keepdim=True), right], -1)
        if asked.mode == "natural":
            anchors = right[:, asked.anchor][:, group.filled[asked.anchor]]
            instances, seeds = (anchors & (anchors.cumsum(1) == 1)).nonzero().unbind(1)
            of_seeds = group.seed_logits[:0]
        else:
            seeds, instances = self._matched(group, asked, targets, gold)
            of_seeds = binary_loss(group.seed_logits, torch.zeros_like(group.seed_logits).index_fill_(0, seeds, 1))
        of_scalars, of_lists = _field_losses(group.logits(group.seeds[seeds]), targets[instances])
        if self._sums:
            return of_seeds, torch.where(asked.scalar, of_scalars, of_lists).sum(1)
        return of_seeds, torch.where(asked.scalar, of_scalars, of_lists / self._settings.pool_size).mean(1)

    @torch.no_grad()
    def _matched(self, group: _Group, asked: RecordGroup, targets: Tensor, gold: Tensor) -> tuple[Tensor, Tensor]:
        logits = group.logits(group.seeds)
        costs = -functional.logsigmoid(group.seed_logits)[:, None].repeat(1, len(targets))
        for cost, own in zip(costs.T, targets, strict=True):
            cost += torch.where(asked.scalar, *_field_losses(logits, own.expand_as(logits))).sum(1)
        if self._own_seeds and asked.mode == "latent":
            is_own = ((group.seed_spans[:, None] == gold).all(-1)[:, None] & asked.gold.any(1)).any(-1)
            costs -= MASKED * ~is_own
        seeds, instances = best_assignment(costs)
        return seeds.to(costs.device), instances.to(costs.device)


def _applied(layer: nn.Linear, values: Tensor) -> Tensor:
    return functional.linear(values, layer.weight, layer.bias)


def _field_losses(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Gives each field's loss if it takes one value or none, and if it takes a list."""
    of_scalars = -logits.log_softmax(-1).masked_fill(~targets, MASKED).logsumexp(-1)
    return of_scalars, binary_loss(logits[..., 1:], targets[..., 1:].float()).sum(-1)
