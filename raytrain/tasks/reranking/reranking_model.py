"""A reranker's batches and its loss."""

from collections.abc import Sequence
from random import Random
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from raytrain.data.passes import Measure
from raytrain.errors import RowError
from raytrain.models.packing import Grid, pack
from raytrain.tasks.contract import Batch, Collator, Step
from raytrain.tasks.fields import clip_text
from raytrain.tasks.lengths import length_for, longest
from raytrain.tasks.reranking.relevance import is_relevant, log_weights, targets_of
from raytrain.tasks.retrieval.rows import Row, keys_of
from raytrain.tasks.retrieval.task import Labels, RetrievalTask
from raytrain.tasks.sequence.sequence_model import Inputs, SequenceModel, pools_by_mean


class RerankingModel(SequenceModel):
    def __init__(self, original: Any) -> None:
        super().__init__(original, _pointwise, takes_choices=False)

    def use_cuda_graphs(self) -> None:
        """A graph would draw other dropout than the pass without gradients that it follows."""


def _pointwise(logits: Tensor, inputs: Inputs) -> Tensor:
    return functional.binary_cross_entropy_with_logits(logits[:, 0], inputs.targets, reduction="none")


def step_loss(step: Step, logits: Tensor, facts: Tensor) -> Tensor:
    """This worker's part of two means: of each passage's binary cross-entropy, and of each query's ListNet loss.

    `facts` has the key of each passage's query, and the bits of its target and of its `log_weights`.
    """
    targets = facts[:, 1].contiguous().view(torch.float64).float()
    pointwise = functional.binary_cross_entropy_with_logits(logits, targets, reduction="sum")
    (all_logits, _), (facts, _) = step.gather(logits), step.gather(facts)
    lists = facts[:, 0] == facts[:, 0].unique()[:, None]
    wanted = torch.where(lists, facts[:, 2].contiguous().view(torch.float64), -torch.inf).softmax(1).float()
    has_order = (lists.sum(1) > 1) & wanted.isfinite().all(1)  # Without a relevant passage, no order is wrong.
    found = torch.where(lists, all_logits, -torch.inf).log_softmax(1).masked_fill(~lists, 0)
    listwise: Tensor = -(torch.where(has_order[:, None], wanted, 0) * found).sum() / has_order.sum().clamp(min=1)
    return (pointwise + len(logits) * listwise) / step.loss_units


class RerankingCollator(Collator[Row]):
    def __init__(self, task: RetrievalTask, labels: Labels, *, training: bool) -> None:
        self._task, self._labels, self._training = task, labels, training
        self._max_length = task.job.model.max_length

    def measure(self, row: Row) -> Measure:
        self._task.check_kind(row, self._labels)
        if not row.passages:
            raise RowError("the row has no passage to score; data.fields.document names its field")
        lengths = list(map(len, self.encode([row], self._max_length + 1)["input_ids"]))
        targets = targets_of(row, self._labels).tolist() if row.labels else []
        names = ["relevant" if is_relevant(each, self._labels) else "not relevant" for each in targets]
        if max(lengths) <= self._max_length:
            return Measure(sum(lengths), labels=names)
        positions = self._task.positions
        needs = length_for(max(map(len, self.encode([row], longest(positions))["input_ids"])), positions)
        return Measure(sum(min(each, self._max_length) for each in lengths), True, labels=names, needs=needs)

    def collate(self, rows: Sequence[Row], randoms: Sequence[Random] = ()) -> Batch:
        encoded, labels = self.encode(rows, self._max_length), self._labels
        lengths = list(map(len, encoded["input_ids"]))
        outputs = np.arange(sum(lengths)) if pools_by_mean(self._task.config) else np.cumsum([0, *lengths[:-1]])
        packed = pack(encoded["input_ids"], outputs, token_types=encoded.get("token_type_ids"))
        targets = torch.cat([targets_of(row, labels) for row in rows])
        scored = torch.tensor([bool(row.labels) for row in rows for _ in row.passages])
        inputs = Inputs(packed, Grid.of([len(row.passages) for row in rows]), targets.float(), scored)
        padding = len(lengths) * max(lengths) - sum(lengths) if self._task.pads else 0
        references = [self._facts(rows, targets)] if self._training else (rows, labels)
        return Batch(inputs, len(rows), int(scored.sum()), sum(lengths), padding, references)

    def _facts(self, rows: Sequence[Row], targets: Tensor) -> Tensor:
        keys = torch.tensor(keys_of([row.query or "" for row in rows for _ in row.passages]))
        weights = torch.cat([log_weights(row, self._labels) for row in rows])
        return torch.stack([keys, targets.view(torch.int64), weights.view(torch.int64)], 1)

    def encode(self, rows: Sequence[Row], limit: int) -> Any:
        pairs = [(clip_text(row.query or "", limit), clip_text(text, limit)) for row in rows for text in row.passages]
        return self._task.tokenizer(pairs, truncation=True, max_length=limit, return_attention_mask=False)
