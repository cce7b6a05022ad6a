"""gliner2's span and counting layers, run once for a whole micro-batch."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from raytrain.models.layers import Adopting
from raytrain.models.linear import linear
from raytrain.models.packing import select
from raytrain.tasks.extraction.span_index import Queries, SpanLayout


class SpanScorer(Adopting):
    @property
    def output_bias(self) -> Any:
        return self.span_rep_layer.out_project[-1].bias

    def forward(self, words: Tensor, *requests: tuple[Tensor, SpanLayout]) -> list[Tensor]:
        """For each set of queries with its layout, the logits as [tiles, tile size, queries].

        No span vector is built: the first linear layer is applied to words before they are paired,
        and the last is folded into the queries.
        """
        layer = self.span_rep_layer
        widen, _, dropout, narrow = layer.out_project
        start_weight, end_weight = widen.weight.chunk(2, dim=1)
        as_start = linear(layer.project_start(words).relu(), start_weight, widen.bias)
        as_end = linear(layer.project_end(words).relu(), end_weight)
        logits = []
        for queries, layout in requests:
            spans = as_start.index_select(0, layout.first_words.flatten())
            spans = dropout(spans.add_(as_end.index_select(0, layout.last_words.flatten())).relu_())
            folded = select(linear(queries, narrow.weight.T), layout.tile_queries).transpose(1, 2)
            bias = select(queries @ narrow.bias, layout.tile_queries)[:, None]
            logits.append(torch.baddbmm(bias, spans.unflatten(0, layout.first_words.shape), folded))
        return logits


class Counter(Adopting):
    """Turns each field's state into one query for each instance."""

    @property
    def output_bias(self) -> Any:
        return self.projector[-1].bias

    def forward(self, fields: Tensor, queries: Queries) -> Any:
        fields = state = fields.index_select(0, queries.fields)
        gru = self.gru
        steps = self.pos_embedding.weight[: len(queries.per_instance)]
        states = []
        step_gates = linear(steps, gru.weight_ih_l0, gru.bias_ih_l0)
        for gates, size in zip(step_gates, queries.per_instance, strict=True):
            state = state[:size]
            step_reset, step_update, step_new = gates.chunk(3)
            reset, update, new = linear(state, gru.weight_hh_l0, gru.bias_hh_l0).chunk(3, dim=1)
            candidate = torch.tanh(step_new + torch.sigmoid(step_reset + reset) * new)
            state = candidate + torch.sigmoid(step_update + update) * (state - candidate)
            states.append(state)
        return self._project(torch.cat(states), torch.cat([fields[:size] for size in queries.per_instance]), queries)

    def _project(self, states: Tensor, fields: Tensor, queries: Queries) -> Any:
        return self.projector(torch.cat([states, fields], dim=1))


class ExpertCounter(Counter):
    @property
    def output_bias(self) -> Any:
        return self.b2

    def _project(self, states: Tensor, fields: Tensor, queries: Queries) -> Any:
        inner = self.dropout(functional.gelu(states @ self.w1 + self.b1[:, None]))
        return (torch.baddbmm(self.b2[:, None], inner, self.w2) * self.router(states).T[..., None]).sum(0)


class AttendingCounter(Counter):
    @property
    def output_bias(self) -> Any:
        return self.transformer.out_projector[-1].bias

    def _project(self, states: Tensor, fields: Tensor, queries: Queries) -> Any:
        block, grid, summed = self.transformer, queries.instances, states + fields
        attended = grid.pad(block.in_projector(summed))
        for layer in block.transformer.layers:
            attended = layer(attended, src_key_padding_mask=~grid.filled)
        return block.out_projector(torch.cat([grid.unpad(attended), summed], dim=1))


COUNTERS = {"count_lstm": Counter, "count_lstm_moe": ExpertCounter, "count_lstm_v2": AttendingCounter}
