"""What embedding and reranking do alike with their rows: checking them, and summing up their labels."""

from collections.abc import Iterable
from typing import TypedDict

from raytrain.data.sources import CORPUS
from raytrain.errors import RowError, RowLeftOut
from raytrain.models.pretrained import vocabulary_digest
from raytrain.tasks.encoder_task import EncoderTask
from raytrain.tasks.fields import Record
from raytrain.tasks.retrieval.names import LABELS
from raytrain.tasks.retrieval.rows import Row


class Labels(TypedDict):
    """These describe one split, since a model may be trained on one kind of row and scored on another."""

    scored: int
    """So many rows have numbers as labels."""
    pairs: int
    """So many have a positive, and perhaps negatives."""
    negatives: int
    low: float
    high: float
    whole: bool
    """This and the two above describe the numbers."""


class RetrievalTask(EncoderTask[Row, Labels]):
    def signature(self) -> list[object]:
        return [super().signature(), self.job.mining.model_dump(), vocabulary_digest(self.tokenizer.get_vocab())]

    def check_row(self, row: Row, split: str) -> None:
        fields = self.job.data.fields
        if split == CORPUS:
            if not "".join(row.passages).strip():
                raise RowLeftOut("the passage is empty")
        elif row.query is None and split != "test":
            raise RowError(f"the field '{fields.query or 'query'}' is missing or null; data.fields.query names it")
        elif not (row.passages[0] if row.query is None else row.query).strip():
            raise RowError(f"the {'text' if row.query is None else 'query'} is empty")
        elif not row.labels and split != "test":
            raise RowError(
                f"the row needs a '{fields.positive or 'positive'}', or a '{fields.document or 'document'}' with a "
                f"'{fields.label}'; data.fields.positive, data.fields.document and data.fields.label name them"
            )

    def check_kind(self, row: Row, labels: Labels) -> None:
        """A label that is missing must not make a passage a positive."""
        if row.labels and not row.scored and all(row.labels) and labels["scored"] > labels["pairs"]:
            raise RowError(f"the row has no '{self.job.data.fields.label}', and most of its split have one")

    def input_of(self, row: Row) -> object:
        return row.passages if row.query is None else row.query.strip()

    def gather_labels(self, rows: Iterable[Row]) -> Labels:
        rows = [row for row in rows if row.labels]
        numbers = [label for row in rows if row.scored for label in row.labels or ()]
        plain = [row for row in rows if not row.scored]
        return {
            "scored": len(rows) - len(plain),
            "pairs": len(plain),
            "negatives": sum(len(row.passages) - len(row.positives) for row in plain),
            "low": min(numbers, default=0.0),
            "high": max(numbers, default=0.0),
            "whole": all(map(float.is_integer, numbers)),
        }

    def merge_labels(self, parts: Iterable[Labels], training: Labels | None = None) -> Labels:
        parts = list(parts)
        scored = [part for part in parts if part["scored"]]
        if training and training["scored"] and training["whole"] and all(part["whole"] for part in scored):
            ranges = [*scored, training]  # A small split may lack the lowest grade.
        else:
            ranges = scored
        return {
            "scored": sum(part["scored"] for part in parts),
            "pairs": sum(part["pairs"] for part in parts),
            "negatives": sum(part["negatives"] for part in parts),
            "low": min((part["low"] for part in ranges), default=0.0),
            "high": max((part["high"] for part in ranges), default=0.0),
            "whole": all(part["whole"] for part in scored),
        }

    def parse_input(self, record: Record, labels: Labels) -> Row:
        """Whatever is wrong with a label does not keep a row from being predicted."""
        unread = {*LABELS, self.job.data.fields.label, "prediction"}
        return self.parse({name: value for name, value in record.items() if not {name, name.lower()} & unread})

    def labels_of_model(self) -> Labels:
        return self.gather_labels([])
