"""The extraction model: gliner2's weights under gliner2's names, with a batched forward pass."""

import math
from collections.abc import Set
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from raytrain.job import Extraction
from raytrain.tasks.contract import move
from raytrain.tasks.encoder_model import EncoderModel
from raytrain.tasks.extraction.collate import IGNORED, RIGHT, RIGHT_FOR_A_ROLE, Inputs
from raytrain.tasks.extraction.heads import COUNTERS, SpanScorer
from raytrain.tasks.extraction.rows import Kind
from raytrain.tasks.extraction.span_index import Asked, Block, lay_out

_FIRST_LOGIT = -6.0
_FIRST_GAIN = 2.0


class Scores(NamedTuple):
    loss: Tensor
    label_logits: Tensor
    span_logits: Tensor
    asked: list[Asked]
    """With the number of instances that the model predicts."""
    blocks: list[Block]


class ExtractionModel(EncoderModel):
    def __init__(self, original: Any, settings: Extraction) -> None:
        super().__init__(original.encoder)
        self.span_rep = SpanScorer(original.span_rep)
        self.classifier: Any = original.classifier
        self.count_pred = original.count_pred
        self.count_embed = COUNTERS[original.config.counting_layer](original.count_embed)
        weights = (1.0, 1.0) if settings.like_gliner2 else (settings.relation_weight, settings.label_weight)
        self._relation_weight, self._label_weight = weights
        self._max_width: int = original.max_width
        self._pooling = {"mean": "mean", "max": "amax"}.get(original.config.token_pooling)

    @torch.no_grad()
    def ready_fresh_heads(self, labels_per_task: float) -> None:
        """As gliner2 makes them, they damp their input to almost nothing, and give every span and label even odds.

        A span's score is the product of its vector and a query, so opposite biases in the two shift them all.
        """
        for module in (*self.span_rep.modules(), *getattr(self.count_embed, "projector", nn.Module()).modules()):
            if isinstance(module, nn.Linear):
                module.weight.mul_(_FIRST_GAIN)
        of_spans, of_queries = self.span_rep.output_bias, self.count_embed.output_bias
        size = (-_FIRST_LOGIT / len(of_spans)) ** 0.5
        of_spans.fill_(size)
        of_queries.fill_(-size)
        self.classifier[-1].bias.fill_(-math.log(max(labels_per_task - 1, 1)))

    def freeze_unused_heads(self, kinds: Set[Kind]) -> None:
        """A head that the corpus never trains would only be worn down by weight decay."""
        for head in self.heads().values():
            head.requires_grad_("classification" in kinds if head is self.classifier else kinds != {"classification"})

    def forward(self, inputs: Inputs, *, predict: bool = False) -> Tensor | Scores:
        """Every head runs once, in one order, whatever the rows ask: ranks must not differ in that."""
        words, fields, counts, labels = self.encode(inputs.packed).split(inputs.output_sizes)
        if self._pooling:
            pooled = words.new_zeros(sum(inputs.word_counts), words.shape[1])
            index = inputs.token_words[:, None].expand_as(words)
            words = pooled.scatter_reduce(0, index, words, self._pooling, include_self=False)
        label_logits = self.classifier(labels).squeeze(-1).float()
        count_logits = self.count_pred(counts).float()

        layouts = [inputs.layout]
        if predict:
            asked = _with_predicted_counts(inputs.asked, count_logits)
            predicted_layout, blocks = lay_out(asked, inputs.word_counts, self._max_width)
            layouts.append(move(predicted_layout, words.device))
        span_logits = self.span_rep(words, *((self.count_embed(fields, layout.queries), layout) for layout in layouts))

        targets = inputs.span_targets
        weights = (targets != IGNORED).float().masked_fill_(targets == RIGHT_FOR_A_ROLE, self._relation_weight)
        loss = (
            _binary_loss(span_logits[0].float(), (targets >= RIGHT).float(), weights)
            + _binary_loss(label_logits, inputs.label_targets) * self._label_weight
            + functional.cross_entropy(count_logits, inputs.count_targets, ignore_index=IGNORED, reduction="sum")
        )
        return Scores(loss, label_logits, span_logits[1].flatten(0, 1), asked, blocks) if predict else loss


def _binary_loss(logits: Tensor, targets: Tensor, weights: Tensor | None = None) -> Tensor:
    return functional.binary_cross_entropy_with_logits(logits, targets, weights, reduction="sum")


def _with_predicted_counts(asked: list[Asked], count_logits: Tensor) -> list[Asked]:
    counts = torch.argmax(count_logits, dim=1).tolist()
    return [question._replace(instances=count) for question, count in zip(asked, counts, strict=True)]
