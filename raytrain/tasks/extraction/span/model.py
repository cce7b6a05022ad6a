"""The span model. `decode` turns its scores into answers."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from raytrain.job import Extraction
from raytrain.models.encoder import Adopting
from raytrain.models.kernels import linear
from raytrain.models.packing import move, select
from raytrain.tasks.extraction import guidance
from raytrain.tasks.extraction.gliner2_compat import Extractor, Source, decode_spans
from raytrain.tasks.extraction.model import ExtractionModel, answers_of
from raytrain.tasks.extraction.span.collate import IGNORED, RIGHT, RIGHT_FOR_A_ROLE, SpanInputs
from raytrain.tasks.extraction.span.layout import Asked, Block, Queries, SpanLayout, lay_out, valid_spans
from raytrain.tasks.extraction.windows import Example
from raytrain.tasks.spans.rows import Answer

_FIRST_LOGIT = -6.0
_FIRST_GAIN = 2.0


class SpanScorer(Adopting):
    def forward(self, words: Tensor, *requests: tuple[Tensor, SpanLayout]) -> list[Tensor]:
        """For each set of queries with its layout, returns the logits as [tiles, tile size, queries].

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


class CountingLayer(Adopting):
    """Turns each field's state into one query for each instance."""

    @property
    def output_weight_and_bias(self) -> tuple[Tensor, Tensor]:
        return self.projector[-1].weight, self.projector[-1].bias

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


class ExpertCountingLayer(CountingLayer):
    @property
    def output_weight_and_bias(self) -> tuple[Tensor, Tensor]:
        return self.w2, self.b2

    def _project(self, states: Tensor, fields: Tensor, queries: Queries) -> Any:
        inner = self.dropout(functional.gelu(states @ self.w1 + self.b1[:, None]))
        return (torch.baddbmm(self.b2[:, None], inner, self.w2) * self.router(states).T[..., None]).sum(0)


class AttendingCountingLayer(CountingLayer):
    @property
    def output_weight_and_bias(self) -> tuple[Tensor, Tensor]:
        return self.transformer.out_projector[-1].weight, self.transformer.out_projector[-1].bias

    def _project(self, states: Tensor, fields: Tensor, queries: Queries) -> Any:
        block, grid, summed = self.transformer, queries.instances, states + fields
        attended = grid.pad(block.in_projector(summed))
        for layer in block.transformer.layers:
            attended = layer(attended, src_key_padding_mask=~grid.filled)
        return block.out_projector(torch.cat([grid.unpad(attended), summed], dim=1))


_COUNTING_LAYERS = {
    "count_lstm": CountingLayer,
    "count_lstm_moe": ExpertCountingLayer,
    "count_lstm_v2": AttendingCountingLayer,
}


class Scores(NamedTuple):
    loss: Tensor
    label_logits: Tensor
    span_logits: Tensor
    asked: list[Asked]
    """Each question has the number of instances that the model predicts."""
    blocks: list[Block]


class SpanModel(ExtractionModel):
    span_rep: SpanScorer
    count_pred: nn.Module
    count_embed: CountingLayer

    def __init__(self, original: Extractor, settings: Extraction) -> None:
        counting = _COUNTING_LAYERS[original.config.counting_layer](original.count_embed)
        super().__init__(original, settings, {"span_rep": SpanScorer(original.span_rep), "count_embed": counting})
        self._relation_weight = 1.0 if settings.like_gliner2 else settings.relation_weight
        self._max_width: int = original.max_width

    @torch.no_grad()
    def init_heads(self, labels_per_task: float) -> None:
        """A span's score is the product of its vector and a query, so opposite biases in the two shift them all."""
        super().init_heads(labels_per_task)
        for module in (*self.span_rep.modules(), *getattr(self.count_embed, "projector", nn.Module()).modules()):
            if isinstance(module, nn.Linear):
                module.weight.mul_(_FIRST_GAIN)
        of_spans = self.span_rep.span_rep_layer.out_project[-1].bias
        _, of_queries = self.count_embed.output_weight_and_bias
        size = (-_FIRST_LOGIT / len(of_spans)) ** 0.5
        of_spans.fill_(size)
        of_queries.fill_(-size)

    @torch.no_grad()
    def init_guided(self, stand_ins: Mapping[int, int]) -> None:
        """Every span starts at exactly the same logit, which one coordinate holds."""
        super().init_guided(stand_ins)
        layer = self.span_rep.span_rep_layer
        guidance.pass_words_through((layer.project_start, layer.project_end), layer.out_project[0])
        spans = layer.out_project[-1]
        query_weight, query_bias = self.count_embed.output_weight_and_bias
        for values in (spans.weight[0], spans.bias, query_weight, query_bias):
            values.zero_()
        spans.bias[0], query_bias[..., 0] = math.sqrt(-_FIRST_LOGIT), -math.sqrt(-_FIRST_LOGIT)

    def forward(self, inputs: SpanInputs, *, predict: bool = False) -> Tensor | Scores:
        """Every head runs once, in one order, whatever the rows ask: ranks must not differ in that."""
        words, fields, counts, _, label_logits = states = self._read(prompts := inputs.prompts)
        count_logits = self.count_pred(counts).float()

        layouts = [inputs.layout]
        if predict:
            predicted = torch.argmax(count_logits, dim=1).tolist()
            asked = [each._replace(instances=count) for each, count in zip(inputs.asked, predicted, strict=True)]
            predicted_layout, blocks = lay_out(asked, prompts.word_counts, self._max_width)
            layouts.append(move(predicted_layout, words.device))
        span_logits = self.span_rep(words, *((self.count_embed(fields, layout.queries), layout) for layout in layouts))

        targets = inputs.span_targets
        weights = (targets != IGNORED).float().masked_fill_(targets == RIGHT_FOR_A_ROLE, self._relation_weight)
        loss = (
            _binary_loss(span_logits[0].float(), (targets >= RIGHT).float(), weights)
            + _binary_loss(label_logits, prompts.label_targets) * self._label_weight
            + functional.cross_entropy(count_logits, inputs.count_targets, ignore_index=IGNORED, reduction="sum")
        )
        loss = self._with_guidance(loss, prompts, states)
        return Scores(loss, label_logits, span_logits[1].flatten(0, 1), asked, blocks) if predict else loss


def _binary_loss(logits: Tensor, targets: Tensor, weights: Tensor | None = None) -> Tensor:
    return functional.binary_cross_entropy_with_logits(logits, targets, weights, reduction="sum")


def decode(examples: Sequence[Example], scores: Scores, source: Source, threshold: float) -> list[list[Answer]]:
    """Turns a micro-batch's scores into each row's answers."""
    probabilities = scores.span_logits.float().sigmoid().cpu()

    def of_spans() -> Iterator[Answer]:
        questions = (question for example in examples for question in example.span_questions)
        for question, (row, fields, instances), block in zip(questions, scores.asked, scores.blocks, strict=True):
            example = examples[row]
            valid = torch.from_numpy(valid_spans(example.word_count, source.limits.words))
            dense = torch.zeros(*valid.shape, instances, fields)
            if instances:
                dense[valid] = probabilities[block].unflatten(1, (instances, fields))
            yield decode_spans(question, dense.permute(2, 3, 0, 1), example.words, example.choice_words, threshold)

    return answers_of(examples, of_spans(), scores.label_logits, threshold)
