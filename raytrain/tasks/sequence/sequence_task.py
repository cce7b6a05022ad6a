"""What classification, regression and multiple choice do alike."""

import copy
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from random import Random
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer

from raytrain.data.passes import Measure
from raytrain.errors import RowError, UserError
from raytrain.models.dropout import configure_dropout
from raytrain.models.encoder import check_max_length, needs_padding
from raytrain.models.linear import use_fast_linear
from raytrain.models.packing import Grid, pack
from raytrain.models.pretrained import encoder_config, read_config, vocabulary_digest
from raytrain.tasks.contract import Batch, Card, Collator, Task
from raytrain.tasks.fields import read_optional_text, read_text, within_reach
from raytrain.tasks.outcome import Outcome
from raytrain.tasks.sequence.sequence_model import Inputs, Loss, SequenceModel, pools_by_mean
from raytrain.tasks.sequence.sequence_rows import Row, Texts


class SequenceTask(Task[Row]):
    auto_class: ClassVar[Any] = AutoModelForSequenceClassification

    @abstractmethod
    def head_settings(self, labels: Any) -> dict[str, Any]:
        """For the model's config."""

    @abstractmethod
    def targets(self, rows: Sequence[Row], labels: Any) -> tuple[Tensor, list[bool]]:
        """And whether each row has one."""

    @abstractmethod
    def loss(self, labels: Any) -> Loss: ...

    @abstractmethod
    def judge(self, row: Row, logits: Tensor, head: dict[str, Any]) -> Outcome:
        """From the logits of the row's sequences."""

    def label_names(self, row: Row) -> Sequence[str]:
        return ["label"] * (row.label is not None)

    def lost_labels(self, row: Row, labels: Any) -> list[tuple[str, str]]:
        return []

    @cached_property
    def config(self) -> Any:
        if self.job.model.trust_remote_code:
            return AutoConfig.from_pretrained(self.model_name, **self._trust)
        return encoder_config(self.job.model.name, read_config(self.model_name))

    @property
    def _trust(self) -> dict[str, Any]:
        return {"trust_remote_code": self.job.model.trust_remote_code}

    @cached_property
    def tokenizer(self) -> Any:
        try:
            return AutoTokenizer.from_pretrained(self.model_name, **self._trust)
        except (OSError, ValueError) as error:
            raise UserError(f"model.name: cannot load the tokenizer of '{self.job.model.name}': {error}") from None

    @property
    def pads(self) -> bool:
        return needs_padding(self.config)

    def signature(self) -> Any:
        job = self.job
        check_max_length(self.config, job.model.max_length)
        return [
            super().signature(),
            job.classification.model_dump(include={"labels", "multi_label"}),
            vocabulary_digest(self.tokenizer.get_vocab()),
        ]

    def read_texts(self, record: dict[str, Any]) -> Texts:
        fields = self.job.data.fields
        text = read_text(record, fields.text, "data.fields.text")
        return text, read_optional_text(record, fields.text_pair, "data.fields.text_pair")

    def row_of(self, texts: Texts, label: Any) -> Row:
        return Row([texts], label, texts[0] if texts[1] is None else list(texts))

    def check_row(self, row: Row, split: str) -> None:
        if row.label is None and split != "test":
            raise RowError(f"the field '{self.job.data.fields.label}' is missing or null; data.fields.label names it")

    def input_of(self, row: Row) -> Any:
        return row.sequences

    def collator(self, labels: Any, *, training: bool) -> Collator[Row]:
        return _Collator(self, labels, training=training)

    def build_model(self, labels: Any, export: Path | None = None) -> SequenceModel:
        options = {"dtype": torch.float32, "ignore_mismatched_sizes": True, **self._trust}
        try:
            original = self.auto_class.from_pretrained(
                export or self.model_name, config=self._head_config(labels), **options
            )
        except (OSError, ValueError) as error:
            cause = str(error).splitlines()[0]
            raise UserError(f"model.name: cannot load '{self.job.model.name}' for {self.job.task}: {cause}") from None
        configure_dropout(original, self.job.model.dropout)
        use_fast_linear(original)
        takes_choices = self.auto_class is not AutoModelForSequenceClassification
        return SequenceModel(original, self.loss(labels), takes_choices=takes_choices)

    def evaluate(self, model: nn.Module, batch: Batch) -> tuple[Tensor, list[Outcome]]:
        loss, logits = model(batch.inputs, predict=True)
        rows, head = batch.references
        parts = logits.cpu().split([len(row.sequences) for row in rows])
        return loss, [self.judge(row, own, head) for row, own in zip(rows, parts, strict=True)]

    def parse_input(self, record: dict[str, Any], labels: Any) -> Row:
        return self.parse({name: value for name, value in record.items() if name != self.job.data.fields.label})

    def card(self, labels: Any) -> Card:
        options = ", top_k=None" if self.has_threshold(labels) else ""
        code = f"""
from transformers import pipeline

prediction = pipeline("text-classification", folder)(text, truncation=True{options})
"""
        return Card("transformers", "text-classification", code)

    def export(self, weights: Mapping[str, Tensor], labels: Any, folder: Path) -> None:
        model = self.auto_class.from_config(self._head_config(labels), dtype=torch.float32, **self._trust)
        model.load_state_dict(weights)
        model.save_pretrained(folder)
        limit = {"model_max_length": self.job.model.max_length}  # So that `truncation=True` cuts as training did.
        AutoTokenizer.from_pretrained(self.model_name, **limit, **self._trust).save_pretrained(folder)

    def _head_config(self, labels: Any) -> Any:
        config = copy.deepcopy(self.config)
        config.update(self.head_settings(labels))
        return config


class _Collator(Collator[Row]):
    def __init__(self, task: SequenceTask, labels: Any, *, training: bool) -> None:
        self._task = task
        self._labels = labels
        self._training = training
        self._max_length = task.job.model.max_length

    def measure(self, row: Row) -> Measure:
        task, encoded = self._task, self._encode([row], self._max_length + 1)
        lengths = list(map(len, encoded["input_ids"]))
        if not min(lengths):
            raise RowError("the text has no token")
        kept = [min(length, self._max_length) for length in lengths]
        remarks = ["with an empty text"] * (not "".join(text or "" for text in row.sequences[0]).strip())
        return Measure(sum(kept), kept != lengths, task.lost_labels(row, self._labels), task.label_names(row), remarks)

    def collate(self, rows: Sequence[Row], randoms: Sequence[Random] = ()) -> Batch:
        task, encoded = self._task, self._encode(rows, self._max_length)
        lengths = list(map(len, encoded["input_ids"]))
        outputs = np.arange(sum(lengths)) if pools_by_mean(task.config) else np.cumsum([0, *lengths[:-1]])
        targets, scored = task.targets(rows, self._labels)
        packed = pack(encoded["input_ids"], outputs, token_types=encoded.get("token_type_ids"))
        inputs = Inputs(packed, Grid.of([len(row.sequences) for row in rows]), targets, torch.tensor(scored))
        padding = len(lengths) * max(lengths) - sum(lengths) if task.pads else 0
        references = () if self._training else (rows, task.head_settings(self._labels))
        return Batch(inputs, len(rows), sum(scored), sum(lengths), padding, references)

    def _encode(self, rows: Sequence[Row], limit: int) -> Any:
        inputs = [
            (within_reach(first, limit), within_reach(second, limit)) if second else within_reach(first, limit)
            for row in rows
            for first, second in row.sequences
        ]
        return self._task.tokenizer(inputs, truncation=True, max_length=limit, return_attention_mask=False)
