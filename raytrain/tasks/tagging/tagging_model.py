"""A Hugging Face token classifier on packed tokens, and the batches that it takes."""

from collections.abc import Sequence
from random import Random
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from torch.nn import functional

from raytrain.data.passes import Measure
from raytrain.errors import RowError, UserError
from raytrain.job import Job
from raytrain.models.encoder import needs_padding, padded_inputs
from raytrain.models.packing import Packed, indices, pack
from raytrain.tasks.base_models import HeadModel
from raytrain.tasks.contract import Batch, Collator
from raytrain.tasks.long_rows import passes_over
from raytrain.tasks.tagging.entities import Entity, Text
from raytrain.tasks.tagging.tokens import NO_TAG, TaggedWindow, Word, tag_tokens, windows_of, words_of

STORED = "raytrain_tagged_window"
"""This is the only key of a window that is stored in a row's place."""
NOT_ENTITIES = "that are not entities"


class Inputs(NamedTuple):
    packed: Packed
    tags: Tensor
    """Each token in `packed.outputs` has one tag."""


class TaggingModel(HeadModel):
    def forward(self, inputs: Inputs, *, predict: bool = False) -> Tensor | tuple[Tensor, Tensor]:
        logits = self._logits(inputs.packed).float()
        loss = functional.cross_entropy(logits, inputs.tags, ignore_index=NO_TAG, reduction="sum")
        return (loss, logits) if predict else loss

    def _logits(self, packed: Packed) -> Any:
        if self.onnx:
            return self.onnx(packed)
        if needs_padding(config := self.encoder.config):
            padded = self.original(**padded_inputs(config, packed), return_dict=True).logits
            return packed.grid.unpad(padded).index_select(0, packed.outputs)
        states = self.encode(packed)
        for child in self.children():  # Each packed family declares its head's modules in the order that they run in.
            states = states if child is self.encoder else child(states)
        return states


class Tagged(NamedTuple):
    row: Text
    words: list[Word]
    windows: list[TaggedWindow]
    lost: list[tuple[str, Entity]]

    @property
    def tokens(self) -> int:
        """Counts the text's tokens, each of them once."""
        return sum(len(window.tags) for window in self.windows)


class TaggingCollator(Collator[Text | TaggedWindow]):
    def __init__(self, job: Job, tokenizer: Any, tags: Sequence[str], *, pads: bool, training: bool) -> None:
        self._max_length, self._overlap = job.model.max_length, job.token_classification.window_overlap
        self._job = job
        self._tokenizer = tokenizer
        self._tags = tags
        self._places = {tag: place for place, tag in enumerate(tags)}
        self._pads = pads
        self._training = training
        if self._max_length <= (special := tokenizer.num_special_tokens_to_add()):
            raise UserError(f"model.max_length: it leaves no room beside the tokenizer's {special} special tokens")

    def measure(self, row: Text | TaggedWindow) -> Measure:
        assert isinstance(row, Text), "a window comes of a row that was measured"
        [tagged] = self.tag([row])
        windows = [({STORED: list(window)}, len(window.token_ids)) for window in tagged.windows]
        lost = [(reason, f"{label}: {row.text[start:end]}") for reason, (start, end, label) in tagged.lost]
        return Measure(
            tokens=sum(tokens for _, tokens in windows),
            lost_labels=[*lost, *((NOT_ENTITIES, name) for name in row.other_labels)],
            labels=[*(entity.label for entity in row.entities), *row.other_labels],
            windows=windows if len(windows) > 1 else (),
        )

    def collate(self, rows: Sequence[Text | TaggedWindow], randoms: Sequence[Random] = ()) -> Batch:
        tagged = self.tag([row for row in rows if isinstance(row, Text)])
        windows = [window for each in tagged for window in each.windows]
        windows += [row for row in rows if isinstance(row, TaggedWindow)]
        lengths = [len(window.token_ids) for window in windows]
        passes = [slice(None)] if self._training else passes_over(lengths, self._job, len(rows))
        inputs = [_inputs(windows[each]) for each in passes]
        units = sum(int((each.tags != NO_TAG).sum()) for each in inputs)
        padding = len(lengths) * max(lengths) - sum(lengths) if self._pads else 0
        references = () if self._training else (tagged, self._tags)
        return Batch(inputs[0], len(rows), units, sum(lengths), padding, references, inputs[1:])

    def tag(self, rows: Sequence[Text]) -> list[Tagged]:
        # Without `verbose`, transformers warns of each text that is longer than the model takes.
        encodings = self._tokenizer([row.text for row in rows], verbose=False).encodings if rows else []
        return [self._tag(row, encoding) for row, encoding in zip(rows, encodings, strict=True)]

    def _tag(self, row: Text, encoding: Any) -> Tagged:
        if not (own := [index for index, sequence in enumerate(encoding.sequence_ids) if sequence is not None]):
            raise RowError("the text has no token")
        body = range(own[0], own[-1] + 1)
        words = words_of(row, encoding.offsets[body.start : body.stop])
        tags, lost = tag_tokens(row.entities, words, len(body), self._places)
        return Tagged(row, words, windows_of(encoding.ids, body, tags, self._max_length, self._overlap), lost)


def _inputs(windows: Sequence[TaggedWindow]) -> Inputs:
    starts = np.cumsum([0, *(len(window.token_ids) for window in windows[:-1])])
    outputs = [start + each.first + np.arange(len(each.tags)) for start, each in zip(starts, windows, strict=True)]
    tags = indices(np.concatenate([window.tags for window in windows]))
    return Inputs(pack([window.token_ids for window in windows], np.concatenate(outputs)), tags)
