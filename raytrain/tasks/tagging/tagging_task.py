"""The token classification task, as the loop sees it."""

import copy
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import Any, ClassVar, TypedDict

import torch
from torch import Tensor, nn
from transformers import AutoModelForTokenClassification, PreTrainedConfig

from raytrain.data.store import NOT_IN_TEXT
from raytrain.errors import UserError
from raytrain.models.encoder import check_max_length, needs_padding
from raytrain.models.kernels import configure_dropout, use_fast_linear
from raytrain.models.loading import carry_labels
from raytrain.models.pretrained import ModelError, vocabulary_digest
from raytrain.tasks.contract import Batch, Card
from raytrain.tasks.extraction.row_layouts import tagged_spans
from raytrain.tasks.extraction.scoring import Comparison, count, mistake_in
from raytrain.tasks.fields import Record, listed, offset_in
from raytrain.tasks.long_rows import outputs_of
from raytrain.tasks.outcome import Counts, Item, Outcome, per_label, precision_recall_f1
from raytrain.tasks.pretrained_task import PretrainedTask
from raytrain.tasks.tagging.entities import Entity, Text, read_labelled, read_unlabelled
from raytrain.tasks.tagging.tagging_model import NOT_ENTITIES, STORED, TaggingCollator, TaggingModel
from raytrain.tasks.tagging.tokens import OFF_BOUNDARIES, OVERLAPPING, UNSEEN, Window, entities_in

_Found = dict[Entity, float]
"""With the confidence of each."""


class TaggingLabels(TypedDict):
    tags: list[str]


class TaggingTask(PretrainedTask[Text | Window, TaggingLabels]):
    auto_class = AutoModelForTokenClassification
    remedies: ClassVar[dict[str, str]] = {
        NOT_IN_TEXT: "mend the rows in rejected.jsonl; a mention must stand in its text letter for letter",
        OFF_BOUNDARIES: "mend the mentions; the whole words that they touch are trained",
        OVERLAPPING: "a token has one tag, so the longer is trained; the task extraction learns both",
        NOT_ENTITIES: "the task extraction learns relations, structures and classes",
        UNSEEN: "add training rows with the type, or give it the model's name in token_classification.rename",
    }

    @property
    def pads(self) -> bool:
        return needs_padding(self.config)

    @property
    def has_linear_head(self) -> bool:
        return self.config.model_type != "modernbert"

    def signature(self) -> list[object]:
        check_max_length(self.config, self.job.model.max_length)
        if not self.tokenizer.is_fast:
            raise ModelError(f"the tokenizer of '{self.job.model.name}' does not tell the offsets of its tokens")
        own = self.job.token_classification.model_dump(), self.job.extraction.tags, self._tags_of_model()
        return [super().signature(), *own, vocabulary_digest(self.tokenizer.get_vocab())]

    def parse(self, record: Record) -> Text | Window:
        stored: Any = record.get(STORED)
        return Window(*stored) if stored else read_labelled(record, self.job)

    def parse_input(self, record: Record, labels: TaggingLabels) -> Text:
        return read_unlabelled(record, self.job)

    def input_of(self, row: Text | Window) -> object:
        return row[0]

    def gather_labels(self, rows: Iterable[Text | Window]) -> list[str]:
        return sorted({entity.label for row in rows if isinstance(row, Text) for entity in row.entities})

    def merge_labels(self, parts: Iterable[list[str]], training: TaggingLabels | None = None) -> TaggingLabels:
        if training:  # No other split adds to the tags.
            return training
        if not (types := sorted(set(chain.from_iterable(parts)))):
            raise UserError("data.train: there is nothing to learn, as no row has an entity")
        tags, known = ["O", *(prefix + name for name in types for prefix in ("B-", "I-"))], self._tags_of_model()
        return {"tags": known if sorted(known) == sorted(tags) else tags}

    def labels_of_model(self) -> TaggingLabels:
        return {"tags": self._tags_of_model()}

    def _tags_of_model(self) -> list[str]:
        return [name for _, name in sorted((self.config.id2label or {}).items())]

    def describe_task(self, labels: TaggingLabels) -> str:
        types = _types(labels["tags"])
        return f"token_classification, with {len(types):,} entity types: {listed(types)}"

    def preview_row(self, row: Text | Window, labels: TaggingLabels) -> tuple[str, str]:
        if isinstance(row, Text):
            return row.text, "; ".join(
                f"{label}: {row.text[start:end]}" for start, end, label in row.entities
            ) or "nothing"
        own, decode = row.token_ids[row.first :], self.tokenizer.decode
        spans = tagged_spans([labels["tags"][tag] for tag in row.tags])
        return decode(row.token_ids), "; ".join(
            f"{each.name}: {decode(own[each.start : each.end])}" for each in spans
        ) or "nothing"

    def collator(self, labels: TaggingLabels, *, training: bool) -> TaggingCollator:
        return TaggingCollator(self.job, self.tokenizer, labels["tags"], pads=self.pads, training=training)

    def build_model(self, labels: TaggingLabels, export: Path | None = None) -> TaggingModel:
        original, start = self.load_pretrained(export or self.model_name, self._head_config(labels))
        if not export:
            start = carry_labels(
                original,
                start,
                self._tags_of_model(),
                labels["tags"],
                lambda: self.load_pretrained(self.model_name, copy.deepcopy(self.config)),
            )
        configure_dropout(original, self.job.model.dropout)
        use_fast_linear(original)
        model = TaggingModel(original)
        model.loaded_from = start
        return model

    def _head_config(self, labels: TaggingLabels) -> PreTrainedConfig:
        config, tags = copy.deepcopy(self.config), labels["tags"]
        config.update({"id2label": dict(enumerate(tags)), "label2id": {tag: place for place, tag in enumerate(tags)}})
        return config

    def evaluate(self, model: nn.Module, batch: Batch) -> tuple[Tensor, list[Outcome]]:
        losses, logits = zip(*outputs_of(model, batch, predict=True), strict=True)
        types = _types(batch.references[1])
        return torch.stack(losses).sum(), [_judge(*each, types) for each in _decode(batch, torch.cat(logits))]

    def metric_names(self, labels: TaggingLabels) -> list[str]:
        return list(precision_recall_f1({}, "entity_"))

    def metrics(self, counts: Counts, labels: TaggingLabels) -> dict[str, object]:
        table = per_label(counts, "entity")
        return {**precision_recall_f1(table, "entity_"), "per_label": {"entity": table}}

    def export(self, weights: Mapping[str, Tensor], labels: TaggingLabels, folder: Path) -> None:
        self.save_encoder(weights, self._head_config(labels), folder)

    def card(self, labels: TaggingLabels) -> Card:
        stride = min(self.job.token_classification.window_overlap, self.job.model.max_length // 4)
        # `first` reads a word's tag as raytrain does, but the pipeline can tell words apart only in WordPiece.
        has_words = getattr(self.tokenizer.backend_tokenizer.model, "continuing_subword_prefix", None)
        strategy = "first" if has_words else "simple"
        code = f"""
from transformers import pipeline

prediction = pipeline("token-classification", folder, aggregation_strategy="{strategy}", stride={stride})(text)
"""
        return Card("transformers", "token-classification", code)


def _types(tags: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(str(span.name) for tag in tags for span in tagged_spans([tag])))


def _decode(batch: Batch, logits: Tensor) -> Iterator[tuple[Text, _Found]]:
    tagged, names = batch.references
    sizes = [each.tokens for each in tagged]
    confidences, best = (each.cpu().split(sizes) for each in logits.softmax(-1).max(-1))
    for each, tags, sure in zip(tagged, best, confidences, strict=True):
        yield each.row, dict(entities_in(each.words, [names[tag] for tag in tags.tolist()], sure.tolist()))


def _judge(row: Text, found: _Found, types: list[str]) -> Outcome:
    """The prediction has the form of extraction's, so that one program reads both."""
    given, spans = row.given or row.text, {name: list[object]() for name in types}
    for entity, confidence in found.items():
        start, end = entity[:2] if given == row.text else (offset_in(given, side) for side in entity[:2])
        spans[entity.label].append({"text": given[start:end], "confidence": confidence, "start": start, "end": end})
    compared = [Comparison("entity", _items(row.entities), _items(found))]
    if mistake := mistake_in(row.text, compared):
        mistake = mistake._replace(confidence=max(map(found.__getitem__, found.keys() - row.entities), default=None))
    return Outcome(row.text, {"entities": spans}, count(compared) + Counts([("rows",)]), mistake=mistake)


def _items(entities: Iterable[Entity]) -> set[Item]:
    return {(label, (start, end)) for start, end, label in entities}
