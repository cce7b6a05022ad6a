"""`classification.probe_first`: a new head reads the mean of the states, and is fitted before the encoder trains.

The labels' names count as rows too, which tells most where each label has few.
"""

import re
from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from random import Random
from typing import Any, TypedDict

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from raytrain.job import rates
from raytrain.tasks.contract import Batch
from raytrain.tasks.sequence.mean_pooling import takes_a_layer, with_pooling_layer
from raytrain.tasks.sequence.probabilities import class_numbers
from raytrain.tasks.sequence.probe import can_probe, fit_probe
from raytrain.tasks.sequence.sequence_model import SequenceModel
from raytrain.tasks.sequence.sequence_task import Row, SequenceTask

_LEAST_ROWS, _ROWS_PER_CLASS, _MOST_ROWS = 1024, 16, 4096
_MOST_CLASSES = 1000
_NAMES_AT_ONCE = 128


class ClassSummary(TypedDict):
    counts: dict[str, int]
    rows: int
    multi_label: bool


class ClassLabels(ClassSummary):
    classes: list[str]


class ProbedTask(SequenceTask[ClassLabels]):
    @abstractmethod
    def class_weights(self, labels: ClassLabels) -> Tensor | None: ...

    def probes(self, labels: ClassLabels) -> bool:
        """An adapter must fit the starting model, which has no layer for the mean."""
        if not self.job.classification.probe_first or labels["multi_label"] or len(labels["classes"]) > _MOST_CLASSES:
            return False
        job = self.job
        is_usual = not (self.has_own_model or self.overrides("wrap", "loss", "collator", "step"))
        return is_usual and not self.has_trained_head and can_probe(self.config) and job.train.lora.export == "merged"

    def _adds_pooling(self, labels: ClassLabels) -> bool:
        return self.probes(labels) and takes_a_layer(self.config)

    def reads_all_tokens(self, labels: ClassLabels) -> bool:
        return self.probes(labels) or super().reads_all_tokens(labels)

    def head_config(self, labels: ClassLabels) -> PreTrainedConfig:
        config = super().head_config(labels)
        if self.probes(labels) and not takes_a_layer(config):
            config.classifier_pooling = "mean"
        return config

    def export_config(self, labels: ClassLabels) -> PreTrainedConfig:
        config = self.head_config(labels)
        if self._adds_pooling(labels):
            config.num_hidden_layers += 1
        return config

    def wrap(self, original: Any, labels: ClassLabels, *, is_export: bool) -> SequenceModel:
        adds_pooling = self._adds_pooling(labels) and not is_export
        return SequenceModel(original, self.loss(labels), takes_choices=False, adds_pooling=adds_pooling)

    def export(self, weights: Mapping[str, Tensor], labels: ClassLabels, folder: Path) -> None:
        if self._adds_pooling(labels):
            config = self.export_config(labels)
            weights = with_pooling_layer(weights, config, self.meta_network(config).base_model_prefix)
        super().export(weights, labels, folder)

    def rates_for(self, steps: int, labels: ClassLabels) -> rates.Rates:
        if not self.probes(labels) or self.overrides("default_rates"):
            return self.default_rates(steps)
        shape, lora = rates.Shape.of(self.config), bool(self.job.train.lora.rank)
        head = rates.probed_head_rate(shape, steps, is_linear=self.has_linear_head)
        return rates.settled(rates.hurried_encoder_rate(shape, steps, lora=lora), head, lora=lora)

    def rows_to_fit_head(self, labels: ClassLabels) -> int:
        return min(max(_ROWS_PER_CLASS * len(labels["classes"]), _LEAST_ROWS), _MOST_ROWS) * self.probes(labels)

    def extra_rows(self, labels: ClassLabels) -> Iterable[Sequence[Row]]:
        rows = [row for name in labels["classes"] for row in self._named(name)]
        return (rows[start : start + _NAMES_AT_ONCE] for start in range(0, len(rows), _NAMES_AT_ONCE))

    def drawn_beside(self, row: Row, labels: ClassLabels, random: Random) -> list[Row]:
        """Its label's name, about once in an epoch."""
        if row.sequences[0][1] or not self.probes(labels):
            return []
        name = row.label[0] if isinstance(row.label, list) else row.label
        return self._named(name) if random.random() * labels["counts"].get(name, 1) < 1 else []

    def _named(self, label: str) -> list[Row]:
        """No row for a name without a word, such as `3` or `LABEL_3`."""
        words = re.sub(r"[_\-./]+|(?<=[a-z])(?=[A-Z])", " ", label).lower().strip()
        is_wordy = re.search(r"[^\W\d]{2}", re.sub(r"^(label|class)\b", "", words))
        return [self.row_of((words, None), label)] if is_wordy else []

    def frozen_states(self, model: nn.Module, batch: Batch) -> Sequence[Any]:
        """As arrays, since a tensor's row would take the whole tensor along to another worker."""
        states = model(batch.inputs, pooled=True).float().cpu().numpy()
        return list(zip(states, class_numbers(batch.inputs.targets).tolist(), strict=True))

    def fit_head(self, states: Sequence[Any], labels: ClassLabels) -> dict[str, Tensor]:
        vectors, targets = zip(*states, strict=True)
        weights = self.class_weights(labels)
        weights = torch.ones(len(labels["classes"])) if weights is None else weights
        return fit_probe(
            self.config, torch.stack([torch.tensor(each) for each in vectors]), torch.tensor(targets), weights
        )
