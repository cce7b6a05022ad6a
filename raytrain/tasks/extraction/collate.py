"""From rows to the prompts of a micro-batch. Each architecture adds its own targets and indices."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise, zip_longest
from random import Random
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from raytrain.data.passes import Measure
from raytrain.errors import RowError
from raytrain.job import Job
from raytrain.models.packing import Packed, indices, pack
from raytrain.tasks.contract import LONGER_TEXTS, Batch, Collator
from raytrain.tasks.extraction.augment import Augmenter
from raytrain.tasks.extraction.gliner2_compat import Limits, Prompter, Source
from raytrain.tasks.extraction.guidance import Markers
from raytrain.tasks.extraction.needs import needs_of
from raytrain.tasks.extraction.portable import with_all_labels_described
from raytrain.tasks.extraction.schema import Schema
from raytrain.tasks.extraction.windows import Document, Example, cut, to_record
from raytrain.tasks.lengths import length_for
from raytrain.tasks.long_rows import passes_over
from raytrain.tasks.spans.rows import Question, Row


class Prompts(NamedTuple):
    packed: Packed
    output_sizes: list[int]
    """`packed.outputs` holds the words' tokens, then the markers of fields, of counts and of class labels."""
    token_words: Tensor
    """The word that each of the words' tokens belongs to."""
    word_counts: list[int]
    """A row that is asked for no span has none. If no row is, one word and one field stand in."""
    label_targets: Tensor
    markers: Markers


def augments(job: Job, source: Source) -> bool:
    """By default fresh heads get no augmentation: they learn much sooner from one prompt, and have no skill to keep."""
    enabled = job.extraction.augment.enabled
    return (source.has_heads or job.extraction.like_gliner2) if enabled == "auto" else enabled


def in_passes(examples: list[Example], job: Job, rows: int) -> list[list[Example]]:
    return [examples[own] for own in passes_over([len(each.prompt.token_ids) for each in examples], job, rows)]


@dataclass
class ExtractionCollator(Collator[Row]):
    job: Job
    source: Source
    prompter: Prompter
    schema: Schema
    training: bool
    final_limits: Limits
    """A label past these counts as lost."""

    @abstractmethod
    def _inputs(self, examples: Sequence[Example], randoms: Sequence[Random], *, has_answers: bool) -> object: ...

    @abstractmethod
    def _needs(self, window: Example) -> Counter[str]:
        """Gives the values of the architecture's own keys at which the window loses no label."""

    def measure(self, row: Row) -> Measure:
        document = self._document(row)
        sizes = [len(window.example.prompt.token_ids) for window in document.windows]
        pieces = [to_record(window, row) for window in document.windows if len(sizes) > 1]
        needs = needs_of(document, self.job.model.max_length, self.source)
        for window in document.windows:
            needs |= self._needs(window.example)
        return Measure(
            sum(sizes),
            any(window.example.truncated for window in document.windows),
            list(document.lost_labels(self.final_limits)),
            list(_label_names(document.whole.questions)),
            windows=list(zip(pieces, sizes, strict=False)),
            needs=needs,
        )

    def collate(self, rows: Sequence[Row], randoms: Sequence[Random] = ()) -> Batch:
        """Preparation has cut the training rows into windows. Any other row is cut here, and answered whole."""
        documents = [] if self.training else list(map(self._document, rows))
        if self.training:
            examples = [self._for_training(row, random) for row, random in zip_longest(rows, randoms)]
        else:
            examples = [window.example for document in documents for window in document.windows]
        lengths = [len(example.prompt.token_ids) for example in examples]
        passes = in_passes(examples, self.job, len(rows))
        inputs = [self._inputs(own, randoms, has_answers=any(row.labelled for row in rows)) for own in passes]
        padding = len(lengths) * max(lengths) - sum(lengths) if self.source.pads else 0
        return Batch(inputs[0], len(rows), len(rows), sum(lengths), padding, documents, inputs[1:])

    def _document(self, row: Row) -> Document:
        whole, limit = self._encode(row.text, self._questions(row)), self.job.model.max_length
        if not whole.words.tokens:
            raise RowError(
                f"the schema prompt leaves no room for the text in model.max_length={limit}; "
                f"{LONGER_TEXTS}, or ask each row only for the entity types it lists with extraction.unlisted=unknown"
            ).needing(length_for(2 * limit, self.source.positions))
        if whole.truncated and (self.job.extraction.windows or not self.training):
            return cut(whole, self._encode, self.job.extraction.window_overlap, limit)
        return Document.uncut(whole)

    def _questions(self, row: Row) -> list[Question]:
        return self.schema.for_training(row) if self.training else self.schema.for_evaluation(row)

    def _encode(self, text: str, questions: list[Question]) -> Example:
        with_choices = [question for question in questions if question.choices]
        if self.training and self.job.extraction.like_gliner2:
            with_choices = [question for question in with_choices for _ in question.instances or [{}]]
        elif self.source.is_boundary:
            questions = list(map(with_all_labels_described, questions))
        choice_words = self.prompter.choice_words(with_choices)
        return Example.encode(self.prompter, text, questions, choice_words, self.job.model.max_length)

    def _for_training(self, row: Row, random: Random | None) -> Example:
        questions = self.schema.for_training(row, random)
        if random and augments(self.job, self.source):
            questions = Augmenter(self.job.extraction.augment, random).vary(questions)
        example = self._encode(row.text, questions)
        if not example.truncated:
            return example
        # Chance must not cut more of the text than preparation has reported.
        return max(example, self._encode(row.text, self._questions(row)), key=lambda encoded: len(encoded.words.tokens))

    def _prompts(self, examples: Sequence[Example]) -> Prompts:
        token_rows = [example.prompt.token_ids for example in examples]
        words: list[range] = []
        field_markers: list[int] = []
        count_markers: list[int] = []
        label_markers: list[int] = []
        label_targets: list[bool] = []
        for example, start in zip(examples, accumulate(map(len, token_rows), initial=0), strict=False):
            for question, (own, *fields) in zip(example.questions, example.prompt.markers, strict=True):
                if question.kind == "classification":
                    label_markers += [start + marker for marker in fields]
                    label_targets += [label in question.true_labels for label in question.fields]
                else:
                    field_markers += [start + marker for marker in fields]
                    count_markers.append(start + own)
            words += self._word_tokens(example, start) if example.span_questions else ()
        word_counts = [example.word_count if example.span_questions else 0 for example in examples]
        if not field_markers:  # The heads run all the same, since every rank must call the same modules.
            words, field_markers, word_counts = [range(1)], [0], [1]

        guided = [each.questions for each in examples if self.training and self.job.extraction.guided]
        outputs = [[token for word in words for token in word], field_markers, count_markers, label_markers]
        return Prompts(
            pack(token_rows, np.concatenate(outputs)),
            list(map(len, outputs)),
            indices(np.repeat(np.arange(len(words)), list(map(len, words)))),
            word_counts,
            torch.tensor(label_targets, dtype=torch.float32),
            Markers.of(guided, self.source.encoder_config.hidden_size),
        )

    def _word_tokens(self, example: Example, start: int) -> list[range]:
        bounds = pairwise([*example.prompt.word_positions, len(example.prompt.token_ids)])
        if self.source.token_pooling in ("mean", "max"):
            return [range(start + first, start + max(stop, first + 1)) for first, stop in bounds]
        return [range(start + first, start + first + 1) for first, _ in bounds]


def _label_names(questions: Sequence[Question]) -> Iterator[str]:
    for question in questions:
        yield from (f"{question.name}.{label}" for label in question.true_labels)
        for instance in question.instances:
            yield from (f"{question.name}.{field}" for field, mentions in instance.items() for _ in mentions)
