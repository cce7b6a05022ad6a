"""All that touches gliner2: its checkpoints, its prompt format and its decoders.

Several of the calls are private to gliner2, hence the narrow version range and the parity tests.
"""

import copy
import logging
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property, lru_cache
from pathlib import Path, PureWindowsPath
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeAlias

import torch
from accelerate import init_empty_weights
from gliner2 import BoundaryExtractor, ExtractorConfig, GLiNER2
from gliner2.configuration import BoundaryHeadSettings
from gliner2.inference.runtime import ExtractorRuntimeMixin, format_results
from gliner2.inference.schema_model import SchemaInput
from gliner2.models.base import QueryLayout, QuerySpec
from gliner2.models.boundary.constants import MASK_LOGIT
from gliner2.models.boundary.model import _group_scored_candidates
from gliner2.models.boundary.records import RecordGroupOutput
from gliner2.models.loading import load_checkpoint_state_dict, reconcile_encoder_embeddings
from gliner2.models.outputs import CandidateTensorBatch
from gliner2.processing.records import compile_record_specs, normalize_record_metadata
from gliner2.processor import SchemaTransformer, WhitespaceTokenSplitter
from gliner2.training.matching import linear_sum_assignment
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import AutoModel, AutoTokenizer, PreTrainedConfig

from raytrain.errors import UserError
from raytrain.job import Extraction
from raytrain.models.encoder import encoder_positions, needs_padding
from raytrain.models.mapped import from_pretrained, maps_weights
from raytrain.models.pretrained import HUB_ID, ModelError, encoder_config, read_config, uncut
from raytrain.results import Start
from raytrain.storage.permissions import copy_permissions
from raytrain.tasks.extraction.boundary import settings as boundary
from raytrain.tasks.extraction.schema import MAX_INSTANCES
from raytrain.tasks.fields import Record
from raytrain.tasks.spans.rows import Answer, Found, Kind, Question, Span

Extractor: TypeAlias = GLiNER2 | BoundaryExtractor
HeadSettings: TypeAlias = BoundaryHeadSettings
MASKED: float = MASK_LOGIT

_MARKERS: dict[Kind, str] = {
    "entity": SchemaTransformer.E_TOKEN,
    "structure": SchemaTransformer.C_TOKEN,
    "relation": SchemaTransformer.R_TOKEN,
    "classification": SchemaTransformer.L_TOKEN,
}
_CACHED_PROMPTS, _CACHED_WORDS = 256, 2**16
_HEADS = "heads.safetensors"
# It warns of each word that has no token, such as a lone variation selector. That loses no label.
logging.getLogger("gliner2.processor").addFilter(lambda record: record.funcName != "_format_input_with_mapping")
_DECODER = ExtractorRuntimeMixin()
_WORDS: re.Pattern[str] = WhitespaceTokenSplitter._PATTERN
_MAILBOX, _DOMAIN = "[a-z0-9._%+-]", r"@[a-z0-9.-]+\.[a-z]{2,}"
_WORDS_BUT_ADDRESSES = re.compile(_WORDS.pattern.replace(f"|{_MAILBOX}+{_DOMAIN}", ""), _WORDS.flags)
_MAILBOXES = re.compile(f"(?<!{_MAILBOX}){_MAILBOX}++(?={_DOMAIN})", re.IGNORECASE)


def split_words(text: str, lower: bool = True) -> Iterator[tuple[str, int, int]]:
    """Finds gliner2's words in linear time. Its own pattern looks for an e-mail address from each dash in a run."""
    words = _words_with_addresses(text) if "@" in text else _WORDS_BUT_ADDRESSES.finditer(text)
    return iter([(word[0].lower() if lower else word[0], *word.span()) for word in words])


def _words_with_addresses(text: str) -> Iterator[re.Match[str]]:
    mailboxes, end = {at for found in _MAILBOXES.finditer(text) for at in range(*found.span())}, 0
    while word := _WORDS_BUT_ADDRESSES.search(text, end):
        if word.start() in mailboxes:
            word = _WORDS.match(text, word.start()) or word
        end = word.end()
        yield word


def _splitter(name: str) -> object:
    return split_words if name == "whitespace" else name


class Limits(NamedTuple):
    """The most that a model finds in a window."""

    words: int = sys.maxsize
    """In one mention."""
    instances: int = sys.maxsize
    mentions: int = sys.maxsize


class Source:
    """A GLiNER2 checkpoint, or a plain encoder that is to get fresh heads."""

    def __init__(self, name: str, settings: Extraction, revision: str | None = None) -> None:
        self.name, self._revision = name, revision
        stored = read_config(name, revision)
        self.word_splitter: str | None = stored.get("word_splitter")
        """Only raytrain's own exports store their word splitter."""
        self._prompters: dict[str, Prompter] = {}
        self.has_heads = stored.get("model_type") == "extractor"
        if self.has_heads:
            if (architecture := stored.get("architecture") or "span") not in ("span", "boundary"):
                raise ModelError(f"'{name}' has the unknown architecture {architecture}")
            self.config = ExtractorConfig.from_dict(stored)
            stored = read_config(name, revision, "encoder_config")
        elif settings.architecture == "boundary" or (settings.max_mentions and not settings.architecture):
            head = boundary.PUBLISHED if settings.like_gliner2 else boundary.FOR_NEW_HEADS
            self.config = ExtractorConfig(model_name=self.name, architecture="boundary", boundary_head=head)
        else:
            self.config = ExtractorConfig(model_name=self.name, counting_layer=settings.counting_layer)
        self.architecture: str = self.config.architecture
        self.is_boundary = self.architecture == "boundary"
        self.token_pooling: str = self.config.token_pooling
        self._class = BoundaryExtractor if self.is_boundary else GLiNER2
        self.own_limits = self._read_limits()
        """The model has these unless the job sets others."""
        self._set_limits(settings)
        self.limits = self._read_limits()
        self.encoder_config = encoder_config(name, stored)
        self.positions = encoder_positions(self.encoder_config)
        self.pads = needs_padding(self.encoder_config)

    def _read_limits(self) -> Limits:
        if self.is_boundary:
            return Limits(mentions=boundary.most_mentions(self.config.boundary_head))
        return Limits(self.config.max_width, MAX_INSTANCES)

    def _set_limits(self, settings: Extraction) -> None:
        """No weight depends on them, so a checkpoint's may change too."""
        config = self.config
        if self.is_boundary:
            if settings.max_mentions:
                config.boundary_head = boundary.with_room_for(settings.max_mentions, config.boundary_head)
            return
        if settings.counting_layer not in (None, config.counting_layer):
            raise UserError(
                f"extraction.counting_layer: '{self.name}' has {config.counting_layer}, which cannot change"
            )
        if settings.max_width:
            config.max_width = config.span_head["max_width"] = settings.max_width

    @cached_property
    def head(self) -> HeadSettings:
        return BoundaryHeadSettings(**self.config.boundary_head)

    @cached_property
    def _tokenizer(self) -> Any:
        return self._load_tokenizer()

    def _load_tokenizer(self) -> Any:
        # transformers would warn that it does not know a checkpoint's config.
        config = PreTrainedConfig.from_dict(read_config(self.name, self._revision)) if self.has_heads else None
        try:
            return AutoTokenizer.from_pretrained(self.name, revision=self._revision, config=config)
        except (OSError, ValueError) as error:
            raise ModelError(f"cannot load the tokenizer of '{self.name}': {error}") from None

    def prompter(self, word_splitter: str) -> "Prompter":
        if word_splitter not in self._prompters:
            processor = SchemaTransformer(tokenizer=self._tokenizer, word_splitter=_splitter(word_splitter))
            self._prompters[word_splitter] = Prompter(processor)
        return self._prompters[word_splitter]

    def stand_ins(self) -> dict[int, int]:
        """Maps each marker's token id to that of a pretrained token which does a like job, if there is one.

        gliner2's prompt has no [CLS] or [SEP], where an encoder rests its attention. A mask reads the words beside
        it, and a comma gathers the whole text.
        """
        tokenizer, markers = self.prompter("whitespace").tokenizer, SchemaTransformer
        chosen = {
            markers.P_TOKEN: tokenizer.cls_token_id,
            markers.L_TOKEN: next(reversed(tokenizer.encode(",", add_special_tokens=False)), None),
            **dict.fromkeys([markers.SEP_STRUCT, markers.SEP_TEXT], tokenizer.sep_token_id),
            **dict.fromkeys([markers.E_TOKEN, markers.C_TOKEN, markers.R_TOKEN], tokenizer.mask_token_id),
        }
        return {tokenizer.convert_tokens_to_ids(name): each for name, each in chosen.items() if each is not None}

    def load(self, word_splitter: str) -> tuple[Extractor, Start | None]:
        """If an encoder was stored with a head, this also says which weights are left out."""
        options = {"use_flashdeberta": False, "word_splitter": _splitter(word_splitter)}
        try:
            if self.has_heads:
                model = self._holding(load_checkpoint_state_dict(self.name, {"revision": self._revision}), options)
                return model if maps_weights() else model.float(), None
            # gliner2's own loading knows no revision, and would convert all of the encoder to fp32.
            encoder, start = from_pretrained(AutoModel, self.name, self._revision)
        except OSError as error:
            raise ModelError(f"cannot load the weights of '{self.name}': {error}") from None
        kind = type(self._class.__name__, (self._class,), {"_load_encoder": lambda *_, **__: encoder})
        is_bare = self.encoder_config.architectures == [type(self.encoder_config).__name__.replace("Config", "Model")]
        return kind(self.config, tokenizer=self._load_tokenizer(), **options), None if is_bare else start

    def _holding(self, weights: Mapping[str, Tensor], options: Mapping[str, object]) -> Extractor:
        """Builds a model of these very tensors, where gliner2 would make random ones and copy."""
        weights, tokenizer = dict(weights), self._load_tokenizer()
        with init_empty_weights(include_buffers=False):
            model = self._class(self.config, self._sized_encoder_config(), tokenizer, **options)
        table = model.encoder.get_input_embeddings()
        [name] = [name for name, each in model.named_parameters() if each is table.weight]
        if len(weights[name]) > len(table.weight):  # A checkpoint's table may be larger than its tokenizer.
            model.encoder.resize_token_embeddings(len(weights[name]), mean_resizing=False)
        elif len(weights[name]) < len(table.weight):
            table.to_empty(device="cpu").reset_parameters()
            reconcile_encoder_embeddings(model, weights)
        model.load_state_dict(weights, assign=True)
        return model

    def load_heads(self, word_splitter: str) -> Extractor:
        """Loads what `keep_heads` wrote. The encoder stays on the meta device."""
        options = {"use_flashdeberta": False, "word_splitter": _splitter(word_splitter)}
        with init_empty_weights(include_buffers=False):
            model = self._class(self.config, self._sized_encoder_config(), self._load_tokenizer(), **options)
        heads = load_file(Path(self.name, _HEADS))
        model.load_state_dict(model.encoder.state_dict(prefix="encoder.") | heads, assign=True)
        return model

    def _sized_encoder_config(self) -> PreTrainedConfig:
        config = copy.deepcopy(self.encoder_config)
        config.vocab_size = len(self.prompter("whitespace").vocabulary())
        return config

    def meta_model(self) -> Extractor:
        encoder = self._sized_encoder_config()
        with torch.device("meta"):
            return self._class(self.config, encoder, self._tokenizer, use_flashdeberta=False)

    def export(self, weights: Mapping[str, Tensor], word_splitter: str, folder: Path) -> None:
        model = self._holding(weights, {"use_flashdeberta": False})
        model.config = copy.deepcopy(model.config)
        model.config.word_splitter = word_splitter
        # The export has all of its encoder, so these only say where that came from, which may be a private path.
        if not HUB_ID.fullmatch(name := model.config.model_name):
            model.config.model_name = PureWindowsPath(name).name  # It knows both kinds of slash.
        model.config.name_or_path = model.encoder.config.name_or_path = ""
        model.processor.tokenizer = uncut(model.processor.tokenizer)
        model.save_pretrained(str(folder))


def keep_heads(export: Path) -> None:
    """Copies all weights but the encoder's into a file of their own."""
    weights = load_checkpoint_state_dict(str(export), {})
    save_file({name: each for name, each in weights.items() if not name.startswith("encoder.")}, export / _HEADS)
    copy_permissions(export / "config.json", export / _HEADS)


class Words(NamedTuple):
    text: str
    """The text has the full stop that gliner2 adds to a text that lacks one."""
    tokens: list[str]
    starts: list[int]
    ends: list[int]


class Prompt(NamedTuple):
    token_ids: list[int]
    markers: list[list[int]]
    """For each question, the position of its own marker, then those of its fields."""
    word_positions: list[int]
    """The first token of each word."""


class Prompter:
    def __init__(self, processor: SchemaTransformer) -> None:
        self._processor = processor
        self.tokenizer = processor.tokenizer
        self._opening = lru_cache(_CACHED_PROMPTS)(self._encode_opening)
        self.split = lru_cache(_CACHED_WORDS)(self._split)
        self._word_tokens = lru_cache(_CACHED_WORDS)(self._encode_word)

    def vocabulary(self) -> dict[str, int]:
        return dict(self.tokenizer.get_vocab())

    def words(self, text: str) -> Words:
        text = self._processor._normalize_text(text)
        tokens, starts, ends = zip(*self._processor.word_splitter(text, lower=True), strict=True)
        return Words(text, list(tokens), list(starts), list(ends))

    def _split(self, mention: str) -> list[str]:
        return list(self._processor._tokenize_text(mention))

    def choice_words(self, questions: Sequence[Question]) -> list[str]:
        """Lists the words put before the text, at which a field with choices points."""
        structures = [
            {question.name: {field: {"value": "", "choices": offered} for field, offered in question.choices.items()}}
            for question in questions
        ]
        return list(self._processor._build_classification_prefix({"json_structures": structures}))

    def prompt(self, questions: Sequence[Question], words: list[str]) -> Prompt:
        tasks = [
            self._processor._transform_schema(
                question.name,
                question.fields,
                _MARKERS[question.kind],
                prompt=question.prompt,
                examples=question.examples,
                label_descriptions=question.descriptions,
            )
            for question in questions
        ]
        opening, markers = self._opening(tuple(map(tuple, tasks)))
        token_ids, positions = list(opening), []
        for word in words:
            positions.append(len(token_ids))
            token_ids += self._word_tokens(word)
        return Prompt(token_ids, markers, positions)

    def _encode_opening(self, tasks: Sequence[Sequence[str]]) -> tuple[list[int], list[list[int]]]:
        encoded = self._processor._format_input_with_mapping(list(map(list, tasks)), [])
        return encoded["input_ids"], encoded["schema_special_positions"]

    def _encode_word(self, word: str) -> list[int]:
        encoded = self._processor._format_input_with_mapping([], [word])
        return list(encoded["input_ids"][encoded["text_word_first_positions"][0] :])


def decode_labels(question: Question, logits: Tensor, threshold: float) -> list[tuple[str, float]]:
    decoded: dict[str, Any] = {}
    probabilities = logits.sigmoid() if question.multi_label else logits.softmax(-1)
    config = {"labels": question.fields, "multi_label": question.multi_label, "cls_threshold": threshold}
    _DECODER._decode_classification_probabilities(decoded, "labels", config, probabilities)
    return list(decoded["labels"]) if question.multi_label else [decoded["labels"]]


def decode_spans(
    question: Question, probabilities: Tensor, words: Words, choice_words: list[str], threshold: float
) -> list[Found]:
    """Decodes the instances in `probabilities`, which is [instances, fields, words, widths]."""
    if not len(probabilities):
        return []
    paths = {field: f"{question.name}.{field}" for field in question.fields}
    decoded: dict[str, list[Found]] = {}
    _DECODER._decode_span_probabilities(
        results=decoded,
        schema_name=question.name,
        task_type="relations" if question.kind == "relation" else question.kind,
        field_names=question.fields,
        span_scores=probabilities,
        raw_logits=None,
        pred_count=len(probabilities),
        text_len=len(words.tokens),
        text_tokens=choice_words + words.tokens,
        original_text=words.text,
        start_mapping=words.starts,
        end_mapping=words.ends,
        threshold=threshold,
        metadata={"field_metadata": {path: {"dtype": question.dtype(field)} for field, path in paths.items()}},
        cls_fields={paths[field]: choices for field, choices in question.choices.items()},
        include_confidence=True,
        include_spans=True,
    )
    return list(decoded[question.name])


class RecordScores(NamedTuple):
    """A structure's scores, for each seed that may begin an instance."""

    seed_logits: Tensor
    seed_spans: Tensor
    value_logits: Tensor
    """[seeds, fields, 1 + candidates]"""
    spans: Tensor
    filled: Tensor


class Pair(NamedTuple):
    chance: float
    head: tuple[int, int, float]
    """Its start, its end and its own chance."""
    tail: tuple[int, int, float]


class BoundaryDecoder(BoundaryExtractor):  # type: ignore[misc]
    """gliner2's decoder without its weights. Where it would run a head, it is handed the scores of a micro-batch."""

    enable_records = True

    def __init__(self, head: HeadSettings, threshold: float, *scores: Any) -> None:
        """`scores` are the candidates' spans, mask and logits, and the logits of absences, counts and choices."""
        torch.nn.Module.__init__(self)
        self.boundary_settings, self._threshold, self._policy = head, threshold, head.overlap_policy
        spans, filled, logits, self._absence_logits, log_counts, self._choice_logits = scores
        self._scores = spans.expand(*filled.shape, 2), None, logits, filled, filled.any(-1)
        self._likely = _group_scored_candidates(
            CandidateTensorBatch(*self._scores),
            threshold=threshold,
            probabilities=(logits / head.pair_temperature).sigmoid(),
            count_log_rates=log_counts,
            adaptive_threshold=head.adaptive_threshold,
        )
        self.boundary_head = SimpleNamespace(
            score_explicit_spans=lambda _words, _mask, logits, _asked, spans: logits.gather(2, spans[..., 0])
        )

    def instances(
        self, question: Question, row: int, first: int, record: RecordScores | None, words: Words, choices: list[str]
    ) -> list[Found]:
        """Decodes the entities or a structure. `first` is its first query in the row."""
        own, name = slice(first, first + len(question.fields)), question.name
        kind = "entities" if question.kind == "entity" else "json_structures"
        specs = [{"task_type": kind, "task_name": name, "field_name": field} for field in question.fields]
        likely, text = self._likely[row][own], (len(choices), words.starts, words.ends, words.text, len(words.tokens))
        if question.kind == "entity":
            absent = None if self._absence_logits is None else self._absence_logits[row, own].sigmoid().tolist()
            return [dict(self._decode_entities(0, {}, specs, likely, {}, absent, self._policy, *text, True, True))]

        logits = (self._scores[2] if self._choice_logits is None else self._choice_logits)[row, None, own]
        core = dict.fromkeys(["text_states", "text_mask", "query_states", "query_mask"], logits)
        fields = {
            field: {"dtype": question.dtype(field), "choices": question.choices.get(field)} for field in question.fields
        }
        metadata = {"field_metadata": {f"{name}.{field}": each for field, each in fields.items()}}
        batch, threshold = SimpleNamespace(text_tokens=[choices]), self._threshold
        if record is None:
            given = specs, likely, metadata, set[str](), self._policy, *text, threshold
            found = self._decode_legacy_structures(batch, 0, core, *given, True, True)
        else:
            queries = tuple(QuerySpec(at, 0, kind, name, at, field) for at, field in enumerate(question.fields))
            batch.record_specs = [
                compile_record_specs(query_layout=QueryLayout(queries), record_metadata={name: question.record})
            ]
            with_states = *self._scores, self._scores[2][..., None]  # It only asks whether there are any.
            scores = CandidateTensorBatch(*(None if each is None else each[row, None, own] for each in with_states))

            def decoded(seed_logits: Tensor) -> Any:
                seeds = record._replace(seed_logits=seed_logits)
                self.record_decoder = SimpleNamespace(forward_group=lambda spec, *_: _record_group(spec, seeds))
                return self._decode_records(batch, 0, core, scores, *text, True, True, threshold, metadata)

            try:
                found = decoded(record.seed_logits)
            except ValueError:  # gliner2 cannot place a choice whose anchor lies among the choice words.
                found = decoded(record.seed_logits.masked_fill(record.seed_spans[:, 0] < len(choices), MASKED))
        return list(map(dict, found.get(name, ())))

    def relations(self, pairs: Sequence[Pair], words: Words, choices: list[str]) -> list[Found]:
        def mention(first: int, last: int, chance: float) -> tuple[str, int, int, float]:
            start, end = words.starts[first - len(choices)], words.ends[last - len(choices) - 1]
            return words.text[start:end].strip(), start, end, chance

        def span(text: str, start: int, end: int, chance: float) -> Span:
            return Span(text=text, start=start, end=end, confidence=chance)

        in_text = (each for each in pairs if min(each.head[0], each.tail[0]) >= len(choices))
        edges = [{"score": chance, "head": mention(*head), "tail": mention(*tail)} for chance, head, tail in in_text]
        return [
            {"head": span(*edge["head"]), "tail": span(*edge["tail"]), "confidence": edge["score"]}
            for edge in self._deduplicate_relation_edges(edges)
        ]


def _record_group(spec: Any, scores: RecordScores) -> RecordGroupOutput:
    columns = torch.nn.functional.pad(scores.filled, (1, 0), value=True)
    return RecordGroupOutput(
        spec=spec,
        object_logits=scores.seed_logits,
        assign_logits=[scores.value_logits[:, field, own] for field, own in enumerate(columns)],
        field_query_ids=list(spec.field_query_ids),
        field_specs=list(spec.fields),
        field_spans=[spans[own] for spans, own in zip(scores.spans, scores.filled, strict=True)],
        field_cand_mask=[],
        field_cand_logits=[],
        instance_seed=[(0, 0)] * len(scores.seed_logits),  # It only asks whether there is one.
        instance_spans=list(map(tuple, scores.seed_spans.tolist())),
    )


def best_assignment(costs: Tensor) -> tuple[Tensor, Tensor]:
    rows, columns = linear_sum_assignment(costs)
    return rows, columns


def checked_records(metadata: Any) -> dict[str, dict[str, Any]]:
    """Checks a row's `record_metadata`. Raises `ValueError`."""
    return dict(normalize_record_metadata(metadata))


def format_prediction(questions: Sequence[Question], answers: Sequence[Answer]) -> Record:
    """Formats the answers as `GLiNER2.extract` does with `include_spans` and `include_confidence`."""
    results = {
        question.name: answer[0] if question.kind == "classification" and not question.multi_label else answer
        for question, answer in zip(questions, answers, strict=True)
    }
    relations = [question.name for question in questions if question.kind == "relation"]
    classifications = [question.name for question in questions if question.kind == "classification"]
    return dict(format_results(results, True, relations, classifications))


def checked_schema(given: Record) -> dict[str, Any]:
    """Checks a schema as `gliner2.Schema.from_dict` does, and drops its defaults. Raises `ValidationError`."""
    return dict(SchemaInput.model_validate(given).model_dump(exclude_defaults=True))
