"""The token classification task, as the loop sees it."""

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any, ClassVar, TypedDict

import torch
from torch import Tensor, nn
from transformers import AutoModelForTokenClassification, PreTrainedConfig

from raytrain.data.store import NOT_IN_TEXT
from raytrain.errors import UserError
from raytrain.job import rates
from raytrain.models.pretrained import ModelError, vocabulary_digest
from raytrain.results import Start
from raytrain.tasks.contract import Batch, Card
from raytrain.tasks.encoder_task import EncoderTask, head_for
from raytrain.tasks.fields import Record, listed
from raytrain.tasks.long_rows import outputs_of
from raytrain.tasks.outcome import Counts, Item, Outcome, per_label, precision_recall_f1
from raytrain.tasks.spans.comparison import Comparison, count, mistake_in
from raytrain.tasks.spans.row_layouts import tagged_spans
from raytrain.tasks.spans.rows import in_given_text
from raytrain.tasks.tagging.entities import Entity, Text, read_labelled, read_unlabelled
from raytrain.tasks.tagging.tagging_model import NOT_ENTITIES, STORED, TaggingCollator, TaggingModel
from raytrain.tasks.tagging.tokens import OFF_BOUNDARIES, OVERLAPPING, UNSEEN, TaggedWindow, entities_in

_Found = dict[Entity, float]
"""Each entity that is found has a confidence."""


class TaggingLabels(TypedDict):
    tags: list[str]


class TaggingTask(EncoderTask[Text | TaggedWindow, TaggingLabels]):
    auto_class = AutoModelForTokenClassification
    remedies: ClassVar[dict[str, str]] = {
        NOT_IN_TEXT: "mend the rows in rejected.jsonl; a mention must stand in its text letter for letter",
        OFF_BOUNDARIES: "mend the mentions; the whole words that they touch are trained",
        OVERLAPPING: "a token has one tag, so the longer is trained; the task extraction learns both",
        NOT_ENTITIES: "the task extraction learns relations, structures and classes",
        UNSEEN: "add training rows with the type, or give it the model's name in token_classification.rename",
    }

    @property
    def has_linear_head(self) -> bool:
        return self.config.model_type != "modernbert"

    def default_rates(self, steps: int) -> rates.Rates:
        usual, lora = super().default_rates(steps), bool(self.job.train.lora.rank)
        encoder = rates.hurried_encoder_rate(rates.Shape.of(self.config), steps, lora=lora)
        return usual if self.has_trained_head else rates.settled(encoder, usual.head_lr, lora=lora)

    def signature(self) -> list[object]:
        common = super().signature()
        if not self.tokenizer.is_fast:
            raise ModelError(f"the tokenizer of '{self.job.model.name}' does not tell the offsets of its tokens")
        own = self.job.token_classification.model_dump(), self.job.extraction.tags, self.stored_labels
        return [common, *own, vocabulary_digest(self.tokenizer.get_vocab())]

    def parse(self, record: Record) -> Text | TaggedWindow:
        stored: Any = record.get(STORED)
        return TaggedWindow(*stored) if stored else read_labelled(record, self.job)

    def parse_input(self, record: Record, labels: TaggingLabels) -> Text:
        return read_unlabelled(record, self.job)

    def input_of(self, row: Text | TaggedWindow) -> object:
        return row[0]

    def gather_labels(self, rows: Iterable[Text | TaggedWindow]) -> list[str]:
        return sorted({entity.label for row in rows if isinstance(row, Text) for entity in row.entities})

    def merge_labels(self, parts: Iterable[list[str]], training: TaggingLabels | None = None) -> TaggingLabels:
        if training:  # No other split adds to the tags.
            return training
        if not (types := sorted(set(chain.from_iterable(parts)))):
            raise UserError("data.train: there is nothing to learn, as no row has an entity")
        tags, known = ["O", *(prefix + name for name in types for prefix in ("B-", "I-"))], self.stored_labels
        return {"tags": known if sorted(known) == sorted(tags) else tags}

    def labels_of_model(self) -> TaggingLabels:
        return {"tags": self.stored_labels}

    def describe_task(self, labels: TaggingLabels) -> str:
        types = _types(labels["tags"])
        return f"token_classification, with {len(types):,} entity types: {listed(types)}"

    def preview_row(self, row: Text | TaggedWindow, labels: TaggingLabels) -> tuple[str, str]:
        if isinstance(row, Text):
            text, mentions = row.text, [f"{label}: {row.text[start:end]}" for start, end, label in row.entities]
        else:
            own, spell = row.token_ids[row.first :], self.tokenizer.decode
            spans = tagged_spans([labels["tags"][tag] for tag in row.tags])
            text, mentions = spell(row.token_ids), [f"{name}: {spell(own[start:end])}" for start, end, name, _ in spans]
        return text, "; ".join(mentions) or "nothing"

    def collator(self, labels: TaggingLabels, *, training: bool) -> TaggingCollator:
        return TaggingCollator(self.job, self.tokenizer, labels["tags"], pads=self.pads, training=training)

    def head_config(self, labels: TaggingLabels) -> PreTrainedConfig:
        return self.config_with(head_for(labels["tags"]))

    def carry_head(self, original: nn.Module, start: Start, labels: TaggingLabels) -> Start:
        return self.carry_labels(original, start, labels["tags"])

    def wrap(self, original: Any, labels: TaggingLabels, *, is_export: bool) -> TaggingModel:
        return TaggingModel(original)

    def evaluate(self, model: nn.Module, batch: Batch) -> tuple[Tensor, list[Outcome]]:
        losses, logits = zip(*outputs_of(model, batch, predict=True), strict=True)
        types = _types(batch.references[1])
        return torch.stack(losses).sum(), [_outcome(*each, types) for each in _decode(batch, torch.cat(logits))]

    def metric_names(self, labels: TaggingLabels) -> list[str]:
        return list(precision_recall_f1({}, "entity_"))

    def metrics(self, counts: Counts, labels: TaggingLabels) -> dict[str, object]:
        table = per_label(counts, "entity")
        return {**precision_recall_f1(table, "entity_"), "per_label": {"entity": table}}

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

    def graph_answer(self, labels: TaggingLabels) -> tuple[str, str]:
        code = """prediction = []
for text, encoding, tags in zip(texts, encodings, outputs[0].argmax(-1)):
    words = (encoding.word_to_tokens(word) for word in dict.fromkeys(encoding.word_ids) if word is not None)
    spans = ((encoding.offsets[first][0], encoding.offsets[stop - 1][1], tags[first]) for first, stop in words)
    prediction.append([(text[start:end].strip(), config["id2label"][str(tag)]) for start, end, tag in spans])"""
        return code, "It gives each word the tag of its first token. It cuts a long text, which raytrain reads whole."


def _types(tags: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(str(span.name) for tag in tags for span in tagged_spans([tag])))


def _decode(batch: Batch, logits: Tensor) -> Iterator[tuple[Text, _Found]]:
    tagged, names = batch.references
    sizes = [each.tokens for each in tagged]
    confidences, best = (each.cpu().split(sizes) for each in logits.softmax(-1).max(-1))
    for each, tags, sure in zip(tagged, best, confidences, strict=True):
        yield each.row, dict(entities_in(each.words, [names[tag] for tag in tags.tolist()], sure.tolist()))


def _outcome(row: Text, found: _Found, types: list[str]) -> Outcome:
    """The prediction has the form of extraction's, so that one program reads both."""
    spans = {name: list[object]() for name in types}
    for (start, end, label), confidence in found.items():
        spans[label].append({"text": row.text[start:end], "confidence": confidence, "start": start, "end": end})
    prediction = in_given_text({"entities": spans}, row.text, row.given)
    compared = [Comparison("entity", _items(row.entities), _items(found))]
    if mistake := mistake_in(row.text, compared):
        mistake = mistake._replace(confidence=max(map(found.__getitem__, found.keys() - row.entities), default=None))
    return Outcome(row.text, prediction, count(compared) + Counts([("rows",)]), mistake=mistake)


def _items(entities: Iterable[Entity]) -> set[Item]:
    return {(label, (start, end)) for start, end, label in entities}
