"""From pairs of texts to token ids."""

from collections.abc import Sequence
from itertools import zip_longest
from random import Random
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from raytrain.data.passes import Measure
from raytrain.errors import RowError
from raytrain.job import Job
from raytrain.models.packing import Packed, pack
from raytrain.tasks.contract import Batch, Collator
from raytrain.tasks.fields import within_reach
from raytrain.tasks.seq2seq.code_augment import cannot_parse, vary
from raytrain.tasks.seq2seq.seq2seq_model import NO_TOKEN, Inputs
from raytrain.tasks.seq2seq.vocabulary import Side, Vocabulary


class Pair(NamedTuple):
    source: str
    target: str | None
    """None in a row that is only to be predicted."""
    language: str | None = None


class PairCollator(Collator[Pair]):
    def __init__(self, job: Job, vocabulary: Vocabulary, most_tokens: int, *, packs: bool, training: bool) -> None:
        self._settings = job.seq2seq
        self._max_length = job.model.max_length
        self._vocabulary = vocabulary
        self._most_tokens = most_tokens
        self._packs = packs
        self._training = training

    def measure(self, row: Pair) -> Measure:
        longer = self._max_length + 1
        source = self._encode(self._settings.prefix + row.source, "source", longer)
        target = [] if row.target is None else self._encode(row.target, "target", longer)
        if not source:
            raise RowError("the source has no token")
        obstacles = {
            "cut by model.max_length": len(target) == longer,
            "longer than seq2seq.max_new_tokens": len(target) > self._most_tokens,
            "with a token outside the vocabulary": self._vocabulary.unknown_id in target,
        }
        unparsed = self._training and cannot_parse(row.source, row.language, self._settings.augment)
        return Measure(
            tokens=min(len(source), self._max_length) + min(len(target), self._max_length),
            truncated=longer in (len(source), len(target)),
            labels=["target"] * bool(target),
            lost_labels=[(reason, (row.target or "")[:200]) for reason, applies in obstacles.items() if applies][:1],
            remarks=["not augmented, as they do not parse as JavaScript"] * unparsed,
        )

    def collate(self, rows: Sequence[Pair], randoms: Sequence[Random] = ()) -> Batch:
        sources, targets = [], []
        for row, random in zip_longest(rows, randoms):
            varied = vary(row.source, row.language, self._settings.augment, random) if random else row.source
            prefix = self._settings.prefix
            sources.append(self._sample(prefix + varied, prefix + row.source, "source", random))
            targets.append([] if row.target is None else self._sample(row.target, row.target, "target", random))
        source_ids, target_ids = _padded(sources, NO_TOKEN), _padded(targets, NO_TOKEN)
        real, scored = source_ids != NO_TOKEN, (target_ids.flatten() != NO_TOKEN).nonzero()[:, 0]
        source_ids = source_ids.masked_fill(~real, self._vocabulary.pad_ids["source"])
        inputs = Inputs(source_ids, real.long(), target_ids, scored, _packed(sources, targets) if self._packs else None)
        tokens = int(real.sum()) + len(scored)
        units = len(scored) if self._settings.loss == "token" else sum(map(bool, targets))
        padding = 0 if self._packs else source_ids.numel() + target_ids.numel() - tokens
        return Batch(inputs, len(rows), units, tokens, padding, () if self._training else (rows, self._vocabulary))

    def _sample(self, varied: str, plain: str, side: Side, random: Random | None) -> list[int]:
        """Augmentation must not cut more of a text than preparation has reported."""
        token_ids = self._encode(varied, side, self._max_length + 1, random)
        return token_ids if len(token_ids) <= self._max_length else self._encode(plain, side, self._max_length)

    def _encode(self, text: str, side: Side, limit: int, random: Random | None = None) -> list[int]:
        return self._vocabulary.encode(within_reach(text, limit), side, limit, random)


def _packed(sources: list[list[int]], targets: list[list[int]]) -> tuple[Packed, Packed]:
    filled = [target or [NO_TOKEN] for target in targets]
    return pack(sources, []), pack(filled, np.flatnonzero(np.concatenate(filled) != NO_TOKEN))


def _padded(rows: Sequence[list[int]], filler: int) -> Tensor:
    grid = np.full((len(rows), max(1, *map(len, rows))), filler, np.int64)
    for cells, row in zip(grid, rows, strict=True):
        cells[: len(row)] = row
    return torch.from_numpy(grid)
