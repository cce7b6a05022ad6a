"""The head that finds mentions: it scores each boundary as a start and an end, picks candidates, and scores those.

Every product with a weight matrix runs on real words, boundaries, queries or candidates. Only their scores are padded.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from raytrain.models.encoder import Adopting
from raytrain.models.kernels import attend, dropout, in_fp32, linear, runs_eagerly_on_cpu
from raytrain.models.packing import Grid, select
from raytrain.tasks.extraction.boundary import pool
from raytrain.tasks.extraction.boundary.collate import Choices, Layout
from raytrain.tasks.extraction.gliner2_compat import MASKED, HeadSettings


class Marginals(NamedTuple):
    """Each is [rows, queries, boundaries]. `inside` is of the word after the boundary."""

    starts: Tensor
    ends: Tensor
    inside: Tensor


class Candidates(NamedTuple):
    spans: Tensor
    """[rows, queries, candidates, 2], with one query for all if they share a pool."""
    filled: Tensor
    """[rows, queries, candidates]"""
    logits: Tensor
    proposal_logits: Tensor
    """The cheaper scores by which they were picked."""


class Mentions(NamedTuple):
    marginals: Marginals
    candidates: Candidates
    absence_logits: Tensor | None
    """[rows, queries]"""
    log_counts: Tensor | None
    halves: Tensor | None
    """[rows, 2, boundaries, hidden size]: a span's state for records is that of its start plus that of its end."""
    choice_logits: Tensor | None
    """[rows, queries, choice words]"""


class MentionScorer(Adopting):
    def __init__(self, original: Any) -> None:
        super().__init__(original)
        self.settings: HeadSettings = original.settings
        vars(self)["_original"] = original  # Past `__setattr__`, or its weights would be listed twice.

    def forward(
        self,
        words: Tensor,
        queries: Tensor,
        layout: Layout,
        gold: Tensor,
        injected: Tensor,
        records: bool,
        choices: Choices | None,
    ) -> Mentions:
        """`injected` says for each query which of the `gold` spans are among its candidates in any case."""
        settings, states = self.settings, self._boundaries(words, layout)
        marginals = self._marginals(states, words, queries, layout)
        candidates = self._from_one_pool if settings.candidate_pool == "shared" else self._from_own_pools
        return Mentions(
            marginals,
            candidates(states, words, queries, marginals, layout, gold, injected),
            layout.queries.pad(self.null_projection(queries)[:, 0]).float() if settings.enable_abstention else None,
            layout.queries.pad(self.count_head(queries)[:, 0]).float() if settings.enable_count_head else None,
            self._halves(states, layout) if records else None,
            self._choices(states, words, queries, marginals, layout, choices) if choices else None,
        )

    def _boundaries(self, words: Tensor, layout: Layout) -> Any:
        encoder = self.boundary_encoder
        left = encoder.left_projection(torch.cat([words, encoder.bos_state[None].to(words.dtype)]))
        right = encoder.right_projection(torch.cat([words, encoder.eos_state[None].to(words.dtype)]))
        both = torch.cat([select(left, layout.sides[0]), select(right, layout.sides[1])], 1)
        states = encoder.dropout(encoder.layer_norm(encoder.output_projection(both)))
        for block in encoder.attention_blocks:
            query, key, value = (
                block.qkv_projection(block.norm(states)).unflatten(1, (3, block.num_heads, -1)).unbind(1)
            )
            mixed = attend(query, key, value, layout.boundaries, block.dropout_p * self.training, block.window or None)
            states = states + block.dropout(block.output_projection(mixed.flatten(1)))
        for block in encoder.refinement_blocks:
            states = block(states)
        return states

    def _marginals(self, states: Tensor, words: Tensor, queries: Tensor, layout: Layout) -> Marginals:
        head, boundaries = self.boundary_query_head, layout.boundaries.grid

        def scores(projection: nn.Module, projected: Tensor, grid: Grid) -> Tensor:
            logits = _scaled_products(layout.queries.pad(projection(queries)), grid.pad(head.dropout(projected)))
            return logits.masked_fill(~(layout.queries.filled[:, :, None] & grid.filled[:, None]), MASKED)

        starts = scores(head.start_query_projection, head.start_boundary_projection(states), boundaries)
        ends = scores(head.end_query_projection, head.end_boundary_projection(states), boundaries)
        inside = scores(head.inside_query_projection, head.inside_text_projection(words), layout.words)
        return Marginals(starts, ends, functional.pad(inside, (0, 1), value=MASKED))

    def _from_one_pool(
        self,
        states: Tensor,
        words: Tensor,
        queries: Tensor,
        marginals: Marginals,
        layout: Layout,
        gold: Tensor,
        injected: Tensor,
    ) -> Candidates:
        fits = self._fits(states, layout)
        chosen = pool.choose(marginals.starts, marginals.ends, fits, gold, injected.any(1), self.settings)
        return self._scored(chosen, fits, states, words, queries, marginals, layout)

    def _fits(self, states: Tensor, layout: Layout) -> Tensor:
        builder, grid = self.shared_pool_builder, layout.boundaries.grid
        return _scaled_products(grid.pad(builder.start_projection(states)), grid.pad(builder.end_projection(states)))

    def _scored(
        self,
        chosen: pool.Pool,
        fits: Tensor,
        states: Tensor,
        words: Tensor,
        queries: Tensor,
        marginals: Marginals,
        layout: Layout,
    ) -> Candidates:
        starts, ends, inside = marginals
        first, last = chosen.spans.unbind(-1)
        fits = fits.flatten(1).gather(1, first * fits.shape[-1] + last)
        proposal_logits = fits + starts.amax(1).gather(1, first) + ends.amax(1).gather(1, last)

        logits = self._pool_logits(self._pool_states(states, words, fits, chosen, layout), queries, chosen, layout)
        first, last = (each[:, None].expand_as(logits) for each in (first, last))
        logits = logits + starts.gather(2, first) + ends.gather(2, last)
        if self.settings.use_inside_evidence:
            before = _sums_before(inside)
            logits = logits + (before.gather(2, last) - before.gather(2, first)) * (last - first).clamp(min=1).rsqrt()
        filled = layout.queries.filled[:, :, None] & chosen.filled[:, None]
        return Candidates(chosen.spans[:, None], filled, logits.masked_fill(~filled, MASKED), proposal_logits[:, None])

    def _pool_states(self, states: Tensor, words: Tensor, fits: Tensor, chosen: pool.Pool, layout: Layout) -> Any:
        """Returns [real candidates, pair size]."""
        scorer, boundaries = self.shared_pool_scorer, layout.boundaries
        rows, places = chosen.filled.nonzero().unbind(1)
        first, last = chosen.spans[rows, places].unbind(1)
        width, offsets = last - first, boundaries.bounds.long()[rows]
        own = select(scorer.start_projection(states), offsets + first)
        own = own + select(scorer.end_projection(states), offsets + last)
        lengths = torch.stack([width.log1p(), width / layout.words.filled.sum(1)[rows], width.rsqrt()], 1)
        own = own + scorer.length_projection(lengths.to(own.dtype))
        own = own + scorer.prior_projection(fits.masked_select(chosen.filled)[:, None].to(own.dtype))
        if (pooler := scorer.content_pooler) is not None:
            values = layout.words.pad(pooler.value_projection(words)).float()
            sums = functional.pad(values.cumsum(1), (0, 0, 1, 0)).flatten(0, 1)[None]
            peaks = None
            if pooler.use_soft_max_pool:
                peaks = functional.pad(values.logcumsumexp(1), (0, 0, 1, 0), value=MASKED).flatten(0, 1)[None]
            offsets = rows[None] * boundaries.grid.items.shape[1]
            own = own + scorer.content_projection(
                pooler.pool(sums, peaks, offsets + first, offsets + last, own.dtype)[0]
            )
        return scorer.candidate_norm(own)

    def _pool_logits(self, own: Tensor, queries: Tensor, chosen: pool.Pool, layout: Layout) -> Any:
        scorer, grid = self.shared_pool_scorer, layout.queries
        padded = own.new_zeros(*chosen.filled.shape, own.shape[1]).masked_scatter(chosen.filled[..., None], own)
        for layer in scorer.candidate_layers:
            padded = layer(padded, chosen.spans, chosen.filled)
            own = padded[chosen.filled]
        queries = scorer.query_projection(queries)
        for layer in scorer.query_layers:
            shares = (grid.pad(queries) @ padded.mT).masked_fill(~chosen.filled[:, None], MASKED).softmax(-1)
            queries = grid.unpad(layer(grid.pad(queries), shares @ padded, grid.filled))

        hidden, _, drop, output = scorer.film_output
        gains, shifts = scorer.film(queries).chunk(2, 1)
        parts, weights = (1 + gains, hidden(shifts)), (hidden.weight, output.weight[0], drop.p * self.training)
        if runs_eagerly_on_cpu(own):
            rows = zip(own.split(chosen.sizes), *(each.split(layout.query_counts) for each in parts), strict=True)
            cells = torch.cat([_modulated(*row, *weights).flatten() for row in rows])
            filled = chosen.filled[:, :, None] & grid.filled[:, None]
            modulated = cells.new_zeros(filled.shape).masked_scatter(filled, cells)
        else:
            modulated = _modulated(padded, *map(grid.pad, parts), *weights)
        return _scaled_products(grid.pad(queries), padded) + modulated.mT + output.bias

    def _from_own_pools(
        self,
        states: Tensor,
        words: Tensor,
        queries: Tensor,
        marginals: Marginals,
        layout: Layout,
        gold: Tensor,
        injected: Tensor,
    ) -> Candidates:
        """No published checkpoint has a pool for each query, so gliner2's own modules fill and score them, padded."""
        grid, asked, (starts, ends, inside) = layout.boundaries.grid, layout.queries, marginals
        states, queries = grid.pad(states), asked.pad(queries)
        gold = gold[:, None].expand(*injected.shape, 2)
        found = self.boundary_proposer(
            states, grid.filled, queries, asked.filled, starts, ends, gold_pairs=gold, gold_mask=injected
        )
        before = _sums_before(inside) if self.settings.use_inside_evidence else None
        text = layout.words.filled.sum(1), layout.words.pad(words), layout.words.filled
        logits = self.pair_scorer(states, queries, found, starts, ends, before, *text).float()
        filled = found.valid_mask & asked.filled[..., None]
        return Candidates(found.indices, filled, logits.masked_fill(~filled, MASKED), found.logits.float())

    def _halves(self, states: Tensor, layout: Layout) -> Tensor:
        of_start, of_end = self.candidate_encoder.weight.chunk(2, 1)
        halves = linear(states, of_start, self.candidate_encoder.bias), linear(states, of_end)
        return torch.stack(list(map(layout.boundaries.grid.pad, halves)), 1)

    def _choices(
        self, states: Tensor, words: Tensor, queries: Tensor, marginals: Marginals, layout: Layout, choices: Choices
    ) -> Tensor:
        """Scores each choice as a span, whether or not it is a candidate."""
        (rows, own, offered), settings = choices, self.settings
        firsts = torch.arange(offered.shape[1], device=words.device)
        if settings.candidate_pool == "shared" and not (
            settings.candidate_attention_layers or settings.query_attention_layers
        ):
            filled = layout.words.filled[:, : len(firsts)]
            chosen = pool.Pool(torch.stack([firsts, firsts + 1], 1) * filled[..., None], filled, filled.sum(1).tolist())
            return self._scored(chosen, self._fits(states, layout), states, words, queries, marginals, layout).logits
        # Here a score depends on the other candidates and queries, so as in gliner2 the field is asked alone.
        spans = torch.stack([firsts, firsts + 1], 1).expand(len(rows), 1, -1, -1)
        asked = select(queries, layout.queries.items[rows, own, None])
        given = layout.words.pad(words)[rows], layout.words.filled[rows], asked, layout.queries.filled[rows, own, None]
        logits = vars(self)["_original"].score_explicit_spans(*given, spans, offered[:, None])[:, 0].float()
        return torch.index_put(logits.new_zeros(*layout.queries.filled.shape, len(firsts)), (rows, own), logits)


def _sums_before(inside: Tensor) -> Tensor:
    return functional.pad(inside.masked_fill(inside == MASKED, 0).cumsum(2)[..., :-1], (1, 0))


def _scaled_products(left: Tensor, right: Tensor) -> Tensor:
    return in_fp32(torch.bmm)(left.float(), right.float().mT).float() / math.sqrt(left.shape[-1])


@in_fp32
def _modulated(spans: Tensor, gains: Tensor, shifts: Tensor, hidden: Tensor, output: Tensor, rate: float) -> Any:
    """Runs a small network on each span as each query scales and shifts it, and returns [..., spans, queries].

    The query goes into the network's first layer, so no vector is built for a span and a query together.
    """
    weights = (gains[..., None, :] * hidden).flatten(-3, -2)
    inner = (spans @ weights.mT).add_(shifts.flatten(-2)[..., None, :])
    return dropout(functional.gelu(inner), rate).unflatten(-1, (-1, len(hidden))) @ output
