"""What classification, regression and multiple choice have alike: the row, the task and the collator."""

import json
from abc import abstractmethod
from collections.abc import Sequence
from itertools import chain
from random import Random
from typing import Any, ClassVar, Generic, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AutoModelForSequenceClassification, PreTrainedConfig

from raytrain.data.passes import Measure
from raytrain.errors import RowError
from raytrain.models.packing import Grid, pack
from raytrain.models.pretrained import vocabulary_digest
from raytrain.tasks.contract import Batch, Card, Collator, LabelsT
from raytrain.tasks.encoder_task import EncoderTask, HeadSettings
from raytrain.tasks.fields import Record, clip_text, read_optional_text, read_text
from raytrain.tasks.lengths import length_for, longest
from raytrain.tasks.outcome import Outcome
from raytrain.tasks.sequence.sequence_model import Inputs, Loss, SequenceModel, pools_by_mean

Texts = tuple[str, str | None]


class Row(NamedTuple):
    sequences: list[Texts]
    """What the encoder reads: one text or pair, or one pair for each choice."""
    label: Any
    """It is None in a row that is only to be predicted."""
    shown: Any
    """The input, as it stands beside its prediction."""
    probabilities: dict[str, float] | None = None
    """A teacher's, for each class. The label is then what the teacher would answer."""


class SequenceTask(EncoderTask[Row, LabelsT]):
    auto_class: ClassVar[Any] = AutoModelForSequenceClassification

    @abstractmethod
    def head_settings(self, labels: LabelsT) -> HeadSettings: ...

    @abstractmethod
    def targets(self, rows: Sequence[Row], labels: LabelsT) -> tuple[Tensor, list[bool]]:
        """Returns the rows' targets, and whether each row has one."""

    @abstractmethod
    def loss(self, labels: LabelsT) -> Loss: ...

    @abstractmethod
    def outcome(self, row: Row, logits: Tensor, head: HeadSettings) -> Outcome:
        """Scores a row from the logits of its sequences."""

    def label_names(self, row: Row) -> Sequence[str]:
        return ["label"] * (row.label is not None)

    def lost_labels(self, row: Row, labels: LabelsT) -> list[tuple[str, str]]:
        return []

    def remarks(self, row: Row, *, training: bool) -> list[str]:
        return ["with an empty text"] * (not "".join(text or "" for text in row.sequences[0]).strip())

    def reads_all_tokens(self, labels: LabelsT) -> bool:
        return pools_by_mean(self.config)

    def drawn_beside(self, row: Row, labels: LabelsT, random: Random) -> list[Row]:
        """Further rows that are trained on in the same step as this one."""
        return []

    def signature(self) -> list[object]:
        own = self.job.classification.model_dump(include={"labels", "multi_label"})
        return [super().signature(), own, vocabulary_digest(self.tokenizer.get_vocab())]

    def read_texts(self, record: Record) -> Texts:
        fields = self.job.data.fields
        text = read_text(record, fields.text, "data.fields.text")
        return text, read_optional_text(record, fields.text_pair, "data.fields.text_pair")

    def row_of(self, texts: Texts, label: object) -> Row:
        return Row([texts], label, texts[0] if texts[1] is None else list(texts))

    def check_row(self, row: Row, split: str) -> None:
        if row.label is None and split != "test":
            raise RowError(f"the field '{self.job.data.fields.label}' is missing or null; data.fields.label names it")

    def input_of(self, row: Row) -> list[Texts]:
        return row.sequences

    def preview_row(self, row: Row, labels: LabelsT) -> tuple[str, str]:
        token_ids = _Collator(self, labels, training=True).encode([row], self.job.model.max_length)["input_ids"]
        return " | ".join(self.tokenizer.batch_decode(token_ids)), json.dumps(row.label, ensure_ascii=False)

    def collator(self, labels: LabelsT, *, training: bool) -> Collator[Row]:
        return _Collator(self, labels, training=training)

    def wrap(self, original: Any, labels: LabelsT, *, is_export: bool) -> SequenceModel:
        takes_choices = self.auto_class is not AutoModelForSequenceClassification
        return SequenceModel(original, self.loss(labels), takes_choices=takes_choices)

    def evaluate(self, model: nn.Module, batch: Batch) -> tuple[Tensor, list[Outcome]]:
        loss, logits = model(batch.inputs, predict=True)
        return loss, self.outcomes(logits.cpu(), batch)

    def outcomes(self, logits: Tensor, batch: Batch) -> list[Outcome]:
        rows, head = batch.references
        parts = logits.split([len(row.sequences) for row in rows])
        return [self.outcome(row, own, head) for row, own in zip(rows, parts, strict=True)]

    def parse_input(self, record: Record, labels: LabelsT) -> Row:
        return self.parse({name: value for name, value in record.items() if name != self.job.data.fields.label})

    def card(self, labels: LabelsT) -> Card:
        code = 'prediction = pipeline("text-classification", folder)(text, truncation=True)'
        if self.has_threshold(labels):
            code = f"""scores = pipeline("text-classification", folder)(text, truncation=True, top_k=None)
prediction = [each for each in scores if each["score"] > {self.job.model.threshold}]"""
        return Card("transformers", "text-classification", f"\nfrom transformers import pipeline\n\n{code}\n")

    def graph_answer(self, labels: LabelsT) -> tuple[str, str]:
        return "prediction = outputs[0][:, 0].tolist()", "For a pair of texts, give the tokenizer a tuple."

    def head_config(self, labels: LabelsT) -> PreTrainedConfig:
        return self.classifier_config(self.head_settings(labels))


class _Collator(Collator[Row], Generic[LabelsT]):
    def __init__(self, task: SequenceTask[LabelsT], labels: LabelsT, *, training: bool) -> None:
        self._task = task
        self._labels = labels
        self._training = training
        self._reads_all = task.reads_all_tokens(labels)
        self._max_length = task.job.model.max_length

    def measure(self, row: Row) -> Measure:
        task, encoded = self._task, self.encode([row], self._max_length + 1)
        lengths = list(map(len, encoded["input_ids"]))
        if not min(lengths):
            raise RowError("the text has no token")
        kept = [min(length, self._max_length) for length in lengths]
        remarks = task.remarks(row, training=self._training)
        lost, names = task.lost_labels(row, self._labels), task.label_names(row)
        return Measure(
            sum(kept), kept != lengths, lost, names, remarks, needs=self._needs(row) if kept != lengths else {}
        )

    def _needs(self, row: Row) -> dict[str, int]:
        positions = self._task.positions
        return length_for(max(map(len, self.encode([row], longest(positions))["input_ids"])), positions)

    def collate(self, rows: Sequence[Row], randoms: Sequence[Random] = ()) -> Batch:
        task, count = self._task, len(rows)
        drawn = (task.drawn_beside(row, self._labels, random) for row, random in zip(rows, randoms, strict=False))
        rows = [*rows, *chain.from_iterable(drawn)]
        encoded = self.encode(rows, self._max_length)
        lengths = list(map(len, encoded["input_ids"]))
        outputs = np.arange(sum(lengths)) if self._reads_all else np.cumsum([0, *lengths[:-1]])
        targets, scored = task.targets(rows, self._labels)
        packed = pack(encoded["input_ids"], outputs, token_types=encoded.get("token_type_ids"))
        inputs = Inputs(packed, Grid.of([len(row.sequences) for row in rows]), targets, torch.tensor(scored))
        padding = len(lengths) * max(lengths) - sum(lengths) if task.pads else 0
        references = () if self._training else (rows, task.head_settings(self._labels))
        return Batch(inputs, count, sum(scored), sum(lengths), padding, references)

    def encode(self, rows: Sequence[Row], limit: int) -> Any:
        inputs = [
            (clip_text(first, limit), clip_text(second, limit)) if second else clip_text(first, limit)
            for row in rows
            for first, second in row.sequences
        ]
        return self._task.tokenizer(inputs, truncation=True, max_length=limit, return_attention_mask=False)
