"""The span model's targets and indices, built here and not in the step."""

import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from random import Random
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from raytrain.models.packing import indices
from raytrain.tasks.extraction.collate import ExtractionCollator, Prompts
from raytrain.tasks.extraction.schema import MAX_INSTANCES
from raytrain.tasks.extraction.span.layout import Asked, SpanLayout, lay_out, span_starts
from raytrain.tasks.extraction.windows import Example
from raytrain.tasks.spans.rows import Instance, Question

IGNORED, WRONG, RIGHT, RIGHT_FOR_A_ROLE = -1, 0, 1, 2
_NOWHERE = (sys.maxsize, 0)


class SpanInputs(NamedTuple):
    prompts: Prompts
    asked: list[Asked]
    layout: SpanLayout
    span_targets: Tensor
    """[tiles, tile size, queries], of `IGNORED`, `WRONG` and so on."""
    count_targets: Tensor


@dataclass
class SpanCollator(ExtractionCollator):
    fits_instances: bool
    """False for a model whose count head tells how many instances there are."""

    def _needs(self, window: Example) -> Counter[str]:
        needs = Counter[str]()
        for question in window.questions:
            if self.fits_instances and question.kind in ("relation", "structure"):
                needs |= Counter({f"extraction.{question.kind}_instances": min(len(question.instances), MAX_INSTANCES)})
        return needs

    def _inputs(self, examples: Sequence[Example], randoms: Sequence[Random], *, has_answers: bool) -> SpanInputs:
        prompts = self._prompts(examples)
        questions = [(row, question) for row, example in enumerate(examples) for question in example.span_questions]
        asked = [Asked(row, len(each.fields), self._instances(each) if has_answers else 0) for row, each in questions]
        layout, blocks = lay_out(asked, prompts.word_counts, self.source.limits.words)
        targets = np.full((layout.first_words.numel(), layout.tile_queries.shape[1]), IGNORED, np.int8)
        for (row, question), own, block in zip(questions, asked, blocks, strict=True):
            if own.instances:
                targets[block] = self._span_targets(examples[row], question, randoms[row] if randoms else None)
        counts = indices([self._count_target(question) for _, question in questions])
        return SpanInputs(
            prompts, asked, layout, torch.from_numpy(targets).unflatten(0, layout.first_words.shape), counts
        )

    def _instances(self, question: Question) -> int:
        """Says how many instances are trained. Those that the text lacks have no right span.

        A new count head learns only the most usual count, so the spans' scores must say which instances there are.
        """
        settings = self.job.extraction
        least = {"relation": settings.relation_instances, "structure": settings.structure_instances}
        wanted = 0 if settings.like_gliner2 else least.get(question.kind, 1)
        return min(max(len(question.instances), wanted), MAX_INSTANCES)

    def _span_targets(self, example: Example, question: Question, random: Random | None) -> NDArray[np.int8]:
        """Returns the targets as [spans, instances * fields]."""
        instances = question.instances[:MAX_INSTANCES]
        if len(instances) > 1 and not self.job.extraction.like_gliner2:  # The model cannot know the file's order.
            instances = sorted(instances, key=partial(_first_places, example, question))
        right = RIGHT_FOR_A_ROLE if question.kind == "relation" else RIGHT
        words, fields = example.word_count, question.fields
        first_spans = span_starts(words, self.source.limits.words)
        targets = np.zeros((first_spans[-1], self._instances(question) * len(fields)), np.int8)
        for number, instance in enumerate(instances):
            for column, field in enumerate(fields, number * len(fields)):
                for mention in instance.get(field, ()):
                    for first, last in example.spans(question, field, mention):
                        if last < words and 0 <= last - first < self.source.limits.words:
                            targets[first_spans[first] + last - first, column] = right
        if random and self.job.extraction.drop_negative_spans:
            draws = np.random.default_rng(random.getrandbits(64)).random(targets.shape, np.float32)
            # WRONG is 0 and IGNORED -1. A mask as an index would take several times as long.
            targets -= (draws < self.job.extraction.drop_negative_spans) & (targets == WRONG)
        return targets

    def _count_target(self, question: Question) -> int:
        # gliner2 trains neither count, yet its decoder finds nothing where the count comes out as 0.
        if self.job.extraction.like_gliner2 and (question.kind == "entity" or not question.instances):
            return IGNORED
        return self._instances(question)


def _first_places(example: Example, question: Question, instance: Instance) -> list[tuple[int, int]]:
    return [
        min(
            (span for each in instance.get(field, ()) for span in example.spans(question, field, each)),
            default=_NOWHERE,
        )
        for field in question.fields
    ]
