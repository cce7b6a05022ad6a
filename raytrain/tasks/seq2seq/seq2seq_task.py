"""The seq2seq task, as the loop sees it."""

import hashlib
import heapq
from collections import Counter
from collections.abc import Iterable, Mapping
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import orjson
from torch import Tensor, nn

from raytrain.errors import RowError, UserError
from raytrain.job import FROM_SCRATCH, Job
from raytrain.models import t5
from raytrain.models.dropout import configure_dropout
from raytrain.models.linear import use_fast_linear
from raytrain.models.pretrained import read_config, vocabulary_digest
from raytrain.tasks.contract import Batch, Card, Task
from raytrain.tasks.fields import read_optional_text, read_text, within_reach
from raytrain.tasks.outcome import Counts, Outcome
from raytrain.tasks.seq2seq import networks, vocabulary_fitting
from raytrain.tasks.seq2seq.code_rows import read_function
from raytrain.tasks.seq2seq.pair_collator import Pair, PairCollator
from raytrain.tasks.seq2seq.seq2seq_model import Seq2SeqModel
from raytrain.tasks.seq2seq.text_scores import NAMES, Scorer
from raytrain.tasks.seq2seq.usage import card_of
from raytrain.tasks.seq2seq.vocabulary import Tokenizers, Vocabulary

_LONGEST_KEPT = 256
"""Of the targets, by characters. They are tokenized once there is a vocabulary."""
_MOST_WORDS = 1_000_000
_LEAST_LIMIT = 8


class Seq2SeqTask(Task[Pair]):
    """Its labels are the longest training target's length and, from scratch, the vocabulary."""

    remedies = Task.remedies | {
        "cut by model.max_length": "raise model.max_length",
        "longer than seq2seq.max_new_tokens": "raise seq2seq.max_new_tokens",
        "with a token outside the vocabulary": "raise seq2seq.tokenizer.size, or use a model that knows the script",
    }

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._from_scratch = job.model.name in FROM_SCRATCH
        self._restored: dict[Any, Vocabulary] = {}

    @cached_property
    def _stored_vocabulary(self) -> Tokenizers:
        networks.check_stored(self.job, self.model_name)
        try:
            return Tokenizers.load(self.model_name, trust_remote_code=self.job.model.trust_remote_code)
        except (OSError, ValueError) as error:
            raise UserError(f"model.name: cannot load the tokenizer of '{self.job.model.name}': {error}") from None

    @cached_property
    def _packs(self) -> bool:
        return not self._from_scratch and t5.can_pack(read_config(self.model_name))

    @property
    def pads(self) -> bool:
        return not self._packs

    def _vocabulary(self, labels: Any) -> Vocabulary:
        if not self._from_scratch:
            return self._stored_vocabulary
        if (key := (labels["digest"], self.job.seq2seq.tokenizer.alpha)) not in self._restored:
            self._restored[key] = vocabulary_fitting.restore(labels["vocabulary"], self.job)
        return self._restored[key]

    def _most_tokens(self, labels: Any) -> int:
        given = self.job.seq2seq.max_new_tokens
        return min(max(labels["longest"], _LEAST_LIMIT) if given == "auto" else given, self.job.model.max_length)

    def signature(self) -> Any:
        settings = self.job.seq2seq
        if self._from_scratch:
            known = [
                hashlib.sha256(content).hexdigest() for content in vocabulary_fitting.read_files(self.job).values()
            ]
        else:
            known = list(map(vocabulary_digest, self._stored_vocabulary.tokens()))
        measured = settings.model_dump(include={"prefix": True, "max_new_tokens": True, "tokenizer": {"kind", "size"}})
        return [
            super().signature(),
            known,
            measured,
            settings.augment.insert_variable + settings.augment.rename_variables > 0,
        ]

    def parse(self, record: dict[str, Any]) -> Pair:
        data = self.job.data
        language = record.get("language") if isinstance(record.get("language"), str) else None
        if data.preset:
            return Pair(*read_function(record, wants_name=data.preset == "code_to_name"), language)
        source = read_text(record, data.fields.source, "data.fields.source")
        return Pair(source, read_optional_text(record, data.fields.target, "data.fields.target"), language)

    def check_row(self, row: Pair, split: str) -> None:
        if not row.source.strip():
            raise RowError("the source is empty")
        if split != "test" and not (row.target or "").strip():
            preset, field = self.job.data.preset, self.job.data.fields.target
            raise RowError(
                f"the row has no {preset.removeprefix('code_to_')}"
                if preset
                else f"the field '{field}' is missing or empty; data.fields.target names it"
            )

    def input_of(self, row: Pair) -> Any:
        return row.source

    def gather_labels(self, rows: Iterable[Pair]) -> Any:
        limit, prefix = self.job.model.max_length, self.job.seq2seq.prefix
        pairs = [(within_reach(prefix + row.source, limit), within_reach(row.target or "", limit)) for row in rows]
        words = {
            side: Counter(word for pair in pairs if self._from_scratch for word in pair[index].split())
            for index, side in enumerate(vocabulary_fitting.SIDES)
        }
        return {"words": words, "targets": _longest(target for _, target in pairs)}

    def merge_labels(self, parts: Iterable[Any], training: Any = None) -> Any:
        if training:
            return training
        words, targets = {side: Counter[str]() for side in vocabulary_fitting.SIDES}, list[str]()
        for part in parts:
            targets = _longest(chain(targets, part["targets"]))
            for side, counts in words.items():
                counts.update(part["words"][side])
                if len(counts) > 2 * _MOST_WORDS:
                    words[side] = Counter(dict(counts.most_common(_MOST_WORDS)))
        fitted = vocabulary_fitting.fit(self.job, words) if self._from_scratch else None
        labels = {"vocabulary": fitted, "digest": hashlib.sha256(orjson.dumps(fitted)).hexdigest()[:16]}
        return labels | {"longest": max(len(self._vocabulary(labels).encode(text, "target")) for text in targets)}

    def identity(self, labels: Any) -> dict[str, str]:
        return {"vocabulary": labels["digest"]} if self._from_scratch else {}

    def collator(self, labels: Any, *, training: bool) -> PairCollator:
        return PairCollator(
            self.job, self._vocabulary(labels), self._most_tokens(labels), packs=self._packs, training=training
        )

    def build_model(self, labels: Any, export: Path | None = None) -> Seq2SeqModel:
        if self._from_scratch and not export:
            network = networks.create(self.job, self._vocabulary(labels))
        else:
            network = networks.load(self.job, export or self.model_name)
            configure_dropout(network, self.job.model.dropout)
        use_fast_linear(network)
        networks.set_search(network, self.job, self._most_tokens(labels))
        if self._packs:
            t5.adapt(network)
        return Seq2SeqModel(network, self.job.seq2seq.label_smoothing)

    def evaluate(self, model: nn.Module, batch: Batch) -> tuple[Tensor, list[Outcome]]:
        loss, surprise, generated = model(batch.inputs, predict=True)
        rows, vocabulary = batch.references
        answered = [
            (row.source, row.target, vocabulary.decode(ids[1:]))
            for row, ids in zip(rows, generated.tolist(), strict=True)
        ]
        return loss, Scorer(self.job.seq2seq.bleu_tokenizer).judge(answered, float(surprise), len(batch.inputs.scored))

    def metric_names(self, labels: Any) -> list[str]:
        return list(reversed(NAMES) if self.job.data.preset == "code_to_name" else NAMES)

    def metrics(self, counts: Counts, labels: Any) -> dict[str, Any]:
        return Scorer(self.job.seq2seq.bleu_tokenizer).metrics(counts)

    def export(self, weights: Mapping[str, Tensor], labels: Any, folder: Path) -> None:
        model: Any = self.build_model(labels)
        model.load_weights(weights)
        model.network.save_pretrained(folder)
        self._vocabulary(labels).save(folder)

    def card(self, labels: Any) -> Card:
        stored = {} if self._from_scratch else read_config(self.model_name)
        is_lstm = stored.get("model_type", self.job.model.name) == "lstm"
        return card_of(self.job.seq2seq.prefix, is_lstm=is_lstm, has_two_sides=self._vocabulary(labels).has_two_sides)

    def labels_of_model(self) -> Any:
        return {"longest": self.job.model.max_length}

    def record_of(self, text: str) -> dict[str, Any]:
        return {"code" if self.job.data.preset else self.job.data.fields.source: text}

    def parse_input(self, record: dict[str, Any], labels: Any) -> Pair:
        answer = None if self.job.data.preset else self.job.data.fields.target
        return self.parse({name: value for name, value in record.items() if name != answer})._replace(target=None)


def _longest(texts: Iterable[str]) -> list[str]:
    return heapq.nlargest(_LONGEST_KEPT, texts, key=len)
