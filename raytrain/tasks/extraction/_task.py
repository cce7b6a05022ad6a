"""The extraction task, as the loop sees it."""

from collections.abc import Iterable, Mapping
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from raytrain._errors import UserError
from raytrain._files import write_json
from raytrain.tasks._pretrained import vocabulary_digest
from raytrain.tasks._task import Batch, Counts, Task
from raytrain.tasks.encoders._dropout import configure_dropout
from raytrain.tasks.encoders._encoder import check_max_length
from raytrain.tasks.extraction import _scoring
from raytrain.tasks.extraction._boundary import BoundaryCollator, BoundaryModel
from raytrain.tasks.extraction._collate import ExtractionCollator
from raytrain.tasks.extraction._gliner2 import Source, format_prediction, portable_schema
from raytrain.tasks.extraction._model import ExtractionModel
from raytrain.tasks.extraction._parse import parse_row
from raytrain.tasks.extraction._predict import decode
from raytrain.tasks.extraction._rows import Question, Row
from raytrain.tasks.extraction._schema import Schema, summarise


class ExtractionTask(Task[Row]):
    @cached_property
    def _source(self) -> Source:
        return Source(self.model_name, self.job.extraction)

    @property
    def pads(self) -> bool:
        return self._source.pads

    def signature(self) -> Any:
        check_max_length(self._source.encoder_config, self.job.model.max_length)
        if self._source.is_boundary and self.job.scaling.strategy != "ddp":
            raise UserError(
                "scaling.strategy: a boundary checkpoint runs other heads for other rows, so only ddp trains it"
            )
        return [
            super().signature(),
            self.job.extraction.model_dump(include={"word_splitter", "unlisted", "gliner2_targets"}),
            self._source.max_width,
            vocabulary_digest(self._source.prompter.vocabulary()),
        ]

    def parse(self, record: dict[str, Any]) -> Row:
        return parse_row(record)

    def input_of(self, row: Row) -> Any:
        return row.text

    def gather_labels(self, rows: Iterable[Row]) -> Any:
        return summarise(question for row in rows for question in row.questions)

    def merge_labels(self, parts: Iterable[Any], training: Any = None) -> Any:
        return summarise(Question(**known) for labels in chain([training or []], parts) for known in labels)

    def collator(self, labels: Any, *, training: bool) -> ExtractionCollator:
        schema = Schema(labels, unlisted_is_absent=self.job.extraction.unlisted == "absent")
        kind = BoundaryCollator if self._source.is_boundary else ExtractionCollator
        return kind(self.job, self._source, schema, training=training)

    def build_model(self, labels: Any, export: Path | None = None) -> Any:
        source = Source(str(export), self.job.extraction) if export else self._source
        model: Any = BoundaryModel(source.load()) if source.is_boundary else ExtractionModel(source.load())
        configure_dropout(model, self.job.model.dropout)
        model.freeze_unused_heads({known["kind"] for known in labels})
        if not source.has_heads:  # gliner2 has added its markers to the vocabulary.
            embeddings = model.encoder.get_input_embeddings()
            model.grown = [name for name, module in model.named_modules() if module is embeddings]
        return model

    def evaluate(self, model: nn.Module, batch: Batch) -> tuple[Tensor, list[dict[str, Any]], Counts]:
        if self._source.is_boundary:
            loss, decoded = model(batch.inputs, examples=batch.references)
        else:
            scores = model(batch.inputs, predict=True)
            loss, decoded = scores.loss, decode(batch.references, scores, self._source.max_width)
        predictions, counts = [], Counts()
        for example, answers in zip(batch.references, decoded, strict=True):
            predictions.append({"input": example.text, "prediction": format_prediction(example.questions, answers)})
            counts.update(_scoring.count_row(example.questions, answers))
        return loss, predictions, counts

    def metric_names(self, labels: Any) -> list[str]:
        return _scoring.metric_names({known["kind"] for known in labels})

    def metrics(self, counts: Counts, labels: Any) -> dict[str, Any]:
        return _scoring.metrics(counts, {known["kind"] for known in labels})

    def export(self, weights: Mapping[str, Tensor], labels: Any, folder: Path) -> None:
        self._source.export(weights, folder)
        write_json(folder / "schema.json", portable_schema([Question(**known) for known in labels]))
