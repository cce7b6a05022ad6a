"""The extraction task, as the loop sees it."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any, ClassVar, TypedDict

import torch
from torch import Tensor, nn

from raytrain.data.store import NOT_IN_TEXT, TRUNCATED
from raytrain.errors import RowError, UserError
from raytrain.job import rates
from raytrain.job.keys import AUTO
from raytrain.models.kernels import configure_dropout, use_fast_linear
from raytrain.models.loading import with_labels
from raytrain.models.pretrained import vocabulary_digest
from raytrain.results import Start
from raytrain.storage.files import read_json, write_json
from raytrain.storage.run_folder import EXPORT_RECORD
from raytrain.tasks.contract import LONGER_TEXTS, Batch, Card, TaskModel
from raytrain.tasks.extraction import scoring, windows
from raytrain.tasks.extraction.boundary import decode as boundary
from raytrain.tasks.extraction.boundary import records
from raytrain.tasks.extraction.boundary.collate import BoundaryCollator
from raytrain.tasks.extraction.boundary.model import BoundaryModel
from raytrain.tasks.extraction.collate import ExtractionCollator, augments, in_passes
from raytrain.tasks.extraction.gliner2_compat import Extractor, Limits, Source, format_prediction, keep_heads
from raytrain.tasks.extraction.model import ExtractionModel
from raytrain.tasks.extraction.needs import WIDEST
from raytrain.tasks.extraction.portable import portable_schema, questions_of, read_input
from raytrain.tasks.extraction.schema import Schema, StoredQuestion, in_order_of, summarise
from raytrain.tasks.extraction.span import model as span
from raytrain.tasks.extraction.span.collate import SpanCollator
from raytrain.tasks.extraction.windows import STORED, Example, from_record
from raytrain.tasks.fields import Record, is_unspaced, listed
from raytrain.tasks.graph_task import GraphTask
from raytrain.tasks.lengths import check_max_length, first_length
from raytrain.tasks.long_rows import outputs_of
from raytrain.tasks.outcome import Counts, Outcome
from raytrain.tasks.spans.comparison import count, mistake_in
from raytrain.tasks.spans.parse import parse_row
from raytrain.tasks.spans.rows import Answer, Kind, Question, Row, in_given_text

_RELATION_INSTANCES = 3
_KEYS_OF_THE_LOSS = {"guided", "counting_layer", "drop_negative_spans", "relation_weight", "label_weight", "augment"}
_KEYS_OF_THE_LOSS |= {"relation_instances", "structure_instances"}
_KEYS_OF_ONE_ARCHITECTURE = {"max_width": "span", "counting_layer": "span", "max_mentions": "boundary"}
_KEYS_FOR_SPAN = {"relation_instances", "structure_instances", "relation_weight", "drop_negative_spans", "like_gliner2"}
_KEYS_FOR_SPAN |= {"max_width", "counting_layer", "architecture"}


class ExtractionSummary(TypedDict):
    questions: list[StoredQuestion]
    unspaced_lead: int
    """The texts without spaces outnumber the others by so many."""
    structures: dict[str, records.Evidence]


class ExtractionLabels(TypedDict):
    questions: list[StoredQuestion]
    word_splitter: str


class ExtractionTask(GraphTask[Row, ExtractionLabels]):
    remedies: ClassVar[dict[str, str]] = {
        TRUNCATED: "leave extraction.windows to the run",
        windows.CUT: "leave extraction.windows to the run",
        NOT_IN_TEXT: "mend the rows in rejected.jsonl; a mention must stand in its text letter for letter",
        windows.OFF_BOUNDARIES: "mend the mentions; for text without spaces, set extraction.word_splitter=char",
        windows.AFTER_EMOJI: "if their offsets count an emoji as two, as JavaScript does, set data.offsets=utf-16",
        windows.TOO_WIDE: f"left to the run, that key covers {WIDEST} words; boundary heads and tagging have no limit",
        windows.TOO_MANY: "a span model finds no more in one window; split the rows, or lower model.max_length",
        windows.SPREAD: f"its parts lie more than half a window apart; {LONGER_TEXTS}",
    }

    @cached_property
    def _source(self) -> Source:
        return Source(self.model_name, self.job.extraction, self.job.model.revision)

    @property
    def pads(self) -> bool:
        return self._source.pads

    @property
    def has_fixed_schema(self) -> bool:
        return self.job.extraction.unlisted == "absent" and not augments(self.job, self._source)

    def default_rates(self, steps: int) -> rates.Rates:
        if not self._has_usual_fresh_heads:
            return super().default_rates(steps)  # The job's defaults are gliner2's.
        shape = rates.Shape.of(self._source.encoder_config)
        encoder, head = rates.encoder_rate(shape, steps), rates.deep_head_rate(shape, steps)
        if self._source.is_boundary:
            encoder = rates.boundary_encoder_rate(shape, steps)
        elif self.job.extraction.guided:
            head *= rates.GUIDED_HEAD_SHARE
        return rates.settled(encoder, head, lora=bool(self.job.train.lora.rank))

    @property
    def _has_usual_fresh_heads(self) -> bool:
        return not (self._source.has_heads or self.job.extraction.like_gliner2)

    def chosen_values(self) -> Mapping[str, object]:
        return {
            **first_length(self._source.positions),
            "extraction.architecture": self._source.architecture,
            "extraction.guided": self._has_usual_fresh_heads,
            **({} if self._source.is_boundary else self._least_instances()),
        }

    def values_for(self, labels: ExtractionLabels) -> Mapping[str, object]:
        """Only a boundary model scores pairs. A job that sets or searches a key for `span` means that architecture."""
        given = {*self.stated.extraction.model_dump(exclude_defaults=True, exclude_none=True)}
        given |= {key.removeprefix("extraction.") for key in self.job.tune.space}
        if self._source.has_heads or given & _KEYS_FOR_SPAN or not _kinds(labels) & {"relation", "structure"}:
            return {}
        return {"extraction.architecture": "boundary", "extraction.relation_instances": 1}

    def _least_instances(self) -> dict[str, int]:
        """Nothing is chosen for a model whose count head tells how many there are."""
        least = {"relation_instances": _RELATION_INSTANCES, "structure_instances": 1}
        if not self._has_usual_fresh_heads:  # With fewer than it was trained with, a model would unlearn the rest.
            least = {key: self._trained_with().get(key, 1) for key in least}
        return {f"extraction.{key}": value for key, value in least.items() if max(least.values()) > 1}

    def _trained_with(self) -> Mapping[str, Any]:
        record = self._export_record
        return record["job"].get("extraction", {}) if record else {}

    @property
    def _forms_records(self) -> bool:
        """A run that began without the key has one instance of each structure."""
        source = self._source
        return bool(self.job.extraction.architecture) and source.is_boundary and source.head.enable_records

    @cached_property
    def _export_record(self) -> Any:
        """Reads the starting model's record, if raytrain exported it."""
        file = Path(self.model_name, EXPORT_RECORD)
        return read_json(file) if file.exists() else None

    def least_steps(self) -> int:
        return rates.STEPS_FOR_A_FRESH_HEAD * self._has_usual_fresh_heads

    def signature(self) -> list[object]:
        check_max_length(self.job.model.max_length, self._source.positions, "encoder")
        self._check_architecture()
        source, settings = self._source, self.job.extraction
        left_out = {*_KEYS_OF_THE_LOSS, "max_mentions", *(() if settings.architecture else ["architecture"])}
        digest = vocabulary_digest(source.prompter("whitespace").vocabulary())
        keys = settings.model_dump(exclude=left_out) | ({"max_width": AUTO} if self._fits_width else {})
        return [super().signature(), keys, self._final_limits.words, source.word_splitter, digest]

    @property
    def _fits_width(self) -> bool:
        """A run that began without `extraction.architecture` keeps its model's width."""
        return self.stated.extraction.max_width == AUTO and self.job.extraction.architecture == "span"

    @property
    def _final_limits(self) -> Limits:
        """The width will be raised to fit the rows. They are measured as if it had been, which saves a second pass."""
        own = self._source.own_limits
        return own._replace(words=max(own.words, WIDEST)) if self._fits_width else self._source.limits

    def _check_architecture(self) -> None:
        stated, own = self.stated.extraction, self._source.architecture
        if stated.architecture not in (AUTO, None, own):
            raise UserError(f"extraction.architecture: '{self.job.model.name}' is a {own} checkpoint, and stays one")
        for key, architecture in _KEYS_OF_ONE_ARCHITECTURE.items():
            if architecture != own and getattr(stated, key) not in (AUTO, None):
                raise UserError(
                    f"extraction.{key}: it is for the architecture {architecture}, and this model's is {own}"
                )

    def parse(self, record: Record) -> Row:
        if record.keys() == {STORED}:
            return from_record(record)
        row = parse_row(record, self.job.extraction.tags, in_utf16=self.job.data.offsets == "utf-16")
        if row.record_metadata and self._forms_records:
            records.stated_records(row)  # Here, so that an error has its line.
        return row

    def describe_task(self, labels: ExtractionLabels) -> str:
        asked = (f"{each.name} ({listed(each.fields)})" for each in _questions(labels))
        return f"extraction of {'; '.join(asked)}"

    def preview_row(self, row: Row, labels: ExtractionLabels) -> tuple[str, str]:
        answers = [f"{each.name}: {label}" for each in row.questions for label in each.true_labels]
        answers += [
            f"{field if each.kind == 'entity' else f'{each.name}.{field}'}: {mention.text}"
            for each in row.questions
            for instance in each.instances
            for field, mentions in instance.items()
            for mention in mentions
        ]
        return row.text, "; ".join(answers) or "nothing"

    def input_of(self, row: Row) -> str:
        return row.text

    def gather_labels(self, rows: Iterable[Row]) -> ExtractionSummary:
        rows = list(rows)
        unspaced = sum(is_unspaced(row.text) for row in rows)
        questions = summarise(question for row in rows for question in row.questions)
        structures = records.joined(map(records.evidence_in, rows)) if self._forms_records else {}
        return {"questions": questions, "unspaced_lead": 2 * unspaced - len(rows), "structures": structures}

    def merge_labels(
        self, parts: Iterable[ExtractionSummary], training: ExtractionLabels | None = None
    ) -> ExtractionLabels:
        questions, unspaced_lead = training["questions"] if training else [], 0
        structures: dict[str, records.Evidence] = {}
        for part in parts:
            questions = summarise(Question(**known) for known in chain(questions, part["questions"]))
            unspaced_lead += part["unspaced_lead"]
            structures = records.joined([structures, part["structures"]])
        if not training:
            questions = [records.with_record(known, structures) for known in questions]
        splitter: str = training["word_splitter"] if training else self.job.extraction.word_splitter
        if splitter == "auto":
            splitter = "char" if unspaced_lead > 0 else self._source.word_splitter or "whitespace"
        return {"questions": questions, "word_splitter": splitter}

    def collator(self, labels: ExtractionLabels, *, training: bool) -> ExtractionCollator:
        settings = self.job.extraction
        absent_types = 0 if settings.like_gliner2 else settings.absent_types
        schema = Schema(
            labels["questions"], unlisted_is_absent=settings.unlisted == "absent", absent_types=absent_types
        )
        prompter = self._source.prompter(labels["word_splitter"])
        given = self.job, self._source, prompter, schema, training, self._final_limits
        return (
            BoundaryCollator(*given)
            if self._source.is_boundary
            else SpanCollator(*given, bool(self._least_instances()))
        )

    def build_model(self, labels: ExtractionLabels, export: Path | None = None) -> TaskModel:
        source = Source(str(export), self.job.extraction) if export else self._source
        original, start = source.load(labels["word_splitter"])
        model = self._wrap(source, original, labels)
        model.loaded_from = self._changed_labels(labels) if source.has_heads and not export else start
        return model

    def _changed_labels(self, labels: ExtractionLabels) -> Start | None:
        """No weight belongs to a label, so a dropped one only leaves the schema that the export is asked by default."""
        if not (record := self._export_record):
            return None
        old, new = (_label_names(each["questions"]) for each in (record["labels"], labels))
        return with_labels(Start(unused=[], fresh=[]), old, new, {name: old.index(name) for name in new if name in old})

    def meta_model(self, labels: ExtractionLabels) -> TaskModel:
        return self._wrap(self._source, self._source.meta_model(), labels)

    def _wrap(self, source: Source, original: Extractor, labels: ExtractionLabels) -> ExtractionModel:
        settings = self.job.extraction
        model = (
            BoundaryModel(original, settings, _questions(labels))
            if source.is_boundary
            else span.SpanModel(original, settings)
        )
        if not source.has_heads:
            embeddings = model.encoder.get_input_embeddings()  # gliner2 has added its markers to the vocabulary.
            model.grown = [name for name, module in model.named_modules() if module is embeddings]
            if not settings.like_gliner2:
                sizes = [len(known["fields"]) for known in labels["questions"] if known["kind"] == "classification"]
                model.init_heads(sum(sizes) / max(len(sizes), 1))
                if settings.guided:
                    model.init_guided(source.stand_ins())
        configure_dropout(model, self.job.model.dropout)
        use_fast_linear(model)
        model.freeze_unused_heads(_kinds(labels))
        return model

    def evaluate(self, model: nn.Module, batch: Batch) -> tuple[Tensor, list[Outcome]]:
        [(loss, answered)] = self._answer(model, batch, [self.job.model.threshold])
        outcomes = []
        for whole, answers in answered:
            compared = list(scoring.compare_row(whole.questions, answers))
            prediction, mistake = format_prediction(whole.questions, answers), mistake_in(whole.text, compared)
            if mistake:
                mistake = mistake._replace(confidence=scoring.surest_error(whole.questions, answers, compared))
            outcomes.append(Outcome(whole.text, prediction, count(compared), mistake=mistake))
        return loss, outcomes

    def has_threshold(self, labels: ExtractionLabels) -> bool:
        return any(known["kind"] != "classification" or known["multi_label"] for known in labels["questions"])

    def loss_and_counts_at(
        self, model: nn.Module, batch: Batch, thresholds: Sequence[float]
    ) -> tuple[Tensor, list[Counts]]:
        losses, answered = zip(*self._answer(model, batch, thresholds), strict=True)
        compared = (chain(*(scoring.compare_row(row.questions, answers) for row, answers in each)) for each in answered)
        return losses[0], list(map(count, compared))

    def predict(self, model: nn.Module, batch: Batch, rows: Sequence[Row]) -> list[dict[str, object]]:
        [(_, answered)] = self._answer(model, batch, [self.job.model.threshold])
        return [
            {"prediction": in_given_text(format_prediction(whole.questions, answers), row.text, row.given)}
            for row, (whole, answers) in zip(rows, answered, strict=True)
        ]

    def _answer(
        self, model: nn.Module, batch: Batch, thresholds: Sequence[float]
    ) -> Iterator[tuple[Tensor, list[tuple[Example, list[Answer]]]]]:
        """For each threshold, yields the loss and each row with its answers."""
        documents, losses, decoded = batch.references, [], []
        passes = in_passes([each.example for row in documents for each in row.windows], self.job, len(documents))
        decode: Callable[..., list[list[Answer]]] = boundary.decode if self._source.is_boundary else span.decode
        for scores, examples in zip(outputs_of(model, batch, predict=True), passes, strict=True):
            losses.append(scores.loss)
            decoded.append([decode(examples, scores, self._source, each) for each in thresholds])
        for pending in map(chain.from_iterable, zip(*decoded, strict=True)):
            merged = [(each.whole, each.merge([next(pending) for _ in each.windows])) for each in documents]
            yield torch.stack(losses).sum(), merged

    def metric_names(self, labels: ExtractionLabels) -> list[str]:
        return scoring.metric_names(_kinds(labels))

    def metrics(self, counts: Counts, labels: ExtractionLabels) -> dict[str, object]:
        return scoring.metrics(counts, _kinds(labels))

    def export(self, weights: Mapping[str, Tensor], labels: ExtractionLabels, folder: Path) -> None:
        self._source.export(weights, labels["word_splitter"], folder)
        write_json(folder / "schema.json", portable_schema(_questions(labels)))

    def card(self, labels: ExtractionLabels) -> Card:
        kind = "AutoExtractor" if self._source.is_boundary else "GLiNER2"
        splitter, threshold = labels["word_splitter"], self.job.model.threshold
        code = f"""
from gliner2 import {kind}, Schema

model = {kind}.from_pretrained(folder, word_splitter="{splitter}")
with open(f"{{folder}}/schema.json", encoding="utf-8") as file:
    schema = Schema.from_json(file.read())
prediction = model.extract(text, schema, threshold={threshold}, include_confidence=True, include_spans=True)
"""
        remark = "gliner2 does not store the word splitter, so it must be passed. For long texts, use `extract_long`."
        return Card("gliner2", "token-classification", code, remark)

    def graph_network(self, labels: ExtractionLabels) -> Any:
        return self._source.load(labels["word_splitter"])[0].encoder

    def model_around_graph(self, labels: ExtractionLabels) -> ExtractionModel:
        return self._wrap(self._source, self._source.load_heads(labels["word_splitter"]), labels)

    def drop_graph_weights(self, folder: Path) -> None:
        keep_heads(folder)
        super().drop_graph_weights(folder)

    def graph_answer(self, labels: ExtractionLabels) -> tuple[str, str]:
        return "prediction = outputs[0].shape", (
            "That runs only the encoder, which gives a vector for each token. Answers also need gliner2's prompt "
            "before the text, the heads in `heads.safetensors`, and gliner2's decoder. Those run in Python with torch: "
            "`raytrain.load(folder)` does all three."
        )

    def labels_of_model(self) -> ExtractionLabels:
        chosen = self.job.extraction.word_splitter
        splitter = (self._source.word_splitter or "whitespace") if chosen == "auto" else chosen
        return {"questions": [], "word_splitter": splitter}

    def parse_input(self, record: Record, labels: ExtractionLabels) -> Row:
        row = read_input(record, str(self.job.data.fields.text), _questions(labels))
        return replace(row, questions=self._as_trained(row.questions, labels)) if "schema" in record else row

    def with_schema(self, labels: ExtractionLabels, schema: object) -> tuple[ExtractionLabels, bool]:
        try:
            questions = questions_of(schema)
        except RowError as error:
            raise UserError(f"--schema: {error}") from None
        questions = self._as_trained(questions, labels)
        # As text, since the order counts.
        is_its_own = str(portable_schema(questions)) == str(portable_schema(_questions(labels)))
        return labels | {"questions": [question.stored() for question in questions]}, is_its_own

    def _as_trained(self, questions: list[Question], labels: ExtractionLabels) -> list[Question]:
        """A model that has seen one prompt only knows a type by its place there, and so is asked in that order."""
        record = self._export_record
        return in_order_of(_questions(labels), questions) if record and record.get("fixed_schema") else questions


def _questions(labels: ExtractionLabels) -> list[Question]:
    return [Question(**known) for known in labels["questions"]]


def _label_names(questions: list[StoredQuestion]) -> list[str]:
    """Lists the labels as the scores name them."""
    names = []
    for known in questions:
        prefix = "" if known["kind"] == "entity" else f"{known['name']}."
        names += [known["name"]] if known["kind"] == "relation" else [prefix + field for field in known["fields"]]
    return names


def _kinds(labels: ExtractionLabels) -> set[Kind]:
    return {known["kind"] for known in labels["questions"]}
