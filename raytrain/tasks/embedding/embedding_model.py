"""An encoder with the pooling and the layers of a sentence-transformers model, and the batches that it takes."""

from collections.abc import Sequence
from random import Random
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from raytrain.data.passes import Measure
from raytrain.errors import RowError
from raytrain.models.packing import Grid, Packed, pack
from raytrain.models.pretrained import ModelError
from raytrain.tasks.base_models import EncoderModel
from raytrain.tasks.contract import Batch, Collator
from raytrain.tasks.embedding.layout import Layout
from raytrain.tasks.fields import clip_text
from raytrain.tasks.lengths import length_for, longest
from raytrain.tasks.retrieval.rows import Row, keys_of
from raytrain.tasks.retrieval.task import Labels, RetrievalTask

OWNER, QUERY_KEY, KEY, LABEL = range(4)
"""The columns of a training batch's `references`, which have a row for each text. `OWNER` counts back to the text's
query, and so is 0 for a query. `LABEL` has the bits of a float."""


class Texts(NamedTuple):
    packed: Packed
    pooled: Grid
    """The states of each text, among `packed.outputs`."""
    skipped: Tensor
    """How many tokens of each text precede those."""


class Inputs(NamedTuple):
    parts: list[Texts]
    """An encoder that pads gets the queries and the passages apart, since their lengths differ."""
    order: Tensor
    """The place of each text among those of all parts."""


class _Dense(nn.Module):
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        self.linear = nn.Linear(config["in_features"], config["out_features"], config.get("bias", True))
        name = config.get("activation_function", "torch.nn.Tanh")
        if not (name.startswith("torch.nn.") and hasattr(nn, name.rpartition(".")[2])):
            raise ModelError(f"a dense layer's activation is {name}, which is not one of torch.nn")
        self.activation = getattr(nn, name.rpartition(".")[2])()

    def forward(self, vectors: Tensor) -> Any:
        return self.activation(self.linear(vectors.to(self.linear.weight.dtype)))


class EmbeddingModel(EncoderModel):
    def __init__(self, encoder: Any, layout: Layout) -> None:
        super().__init__(encoder)
        self.dense = nn.ModuleDict({path: _Dense(own) for kind, path, own in layout.after_pooling if kind == "Dense"})
        vars(self)["classifier"] = self.dense
        self._modes, self._cut_at = layout.modes, layout.cut_at
        self._after_pooling = [path for _, path, _ in layout.after_pooling]

    def heads(self) -> dict[str, nn.Module]:
        return {f"dense.{path}": layer for path, layer in self.dense.items()}

    def use_cuda_graphs(self) -> None:
        """A graph would draw other dropout than the pass without gradients that it follows."""

    def forward(self, inputs: Inputs) -> Tensor:
        return self._finished(torch.cat([self._pooled(part) for part in inputs.parts]).index_select(0, inputs.order))

    def vectors_of(self, states: Tensor, filled: Tensor) -> Tensor:
        """Pools all of each text's states, which are padded on the right."""
        skipped = filled.new_zeros(filled.shape[:1], dtype=torch.int64)
        return self._finished(torch.cat([_pool(mode, states, filled[..., None], skipped) for mode in self._modes], 1))

    def _finished(self, vectors: Tensor) -> Tensor:
        for path in self._after_pooling:
            vectors = self.dense[path](vectors) if path in self.dense else functional.normalize(vectors.float())
        return vectors[:, : self._cut_at].float()

    def _pooled(self, texts: Texts) -> Tensor:
        states, filled = texts.pooled.pad(self.encode(texts.packed).float()), texts.pooled.filled
        return torch.cat([_pool(mode, states, filled[..., None], texts.skipped) for mode in self._modes], 1)


class SentenceNetwork(nn.Module):
    """A plain encoder that also gives each text's vector, for an ONNX graph."""

    def __init__(self, encoder: nn.Module, pooling: EmbeddingModel) -> None:
        super().__init__()
        self.base_model, self.dense, self._vectors_of = encoder, pooling.dense, pooling.vectors_of

    def forward(self, **tokens: Tensor) -> dict[str, Tensor]:
        states = self.base_model(**tokens).last_hidden_state
        vectors = self._vectors_of(states, tokens["attention_mask"].bool())
        return {"last_hidden_state": states, "sentence_embedding": vectors}


def _pool(mode: str, states: Tensor, filled: Tensor, skipped: Tensor) -> Tensor:
    if mode == "cls":
        return states[:, 0]
    if mode == "max":
        return states.masked_fill(~filled, -torch.inf).amax(1)
    places, lengths = filled.cumsum(1) * filled, filled.sum(1, keepdim=True)
    if mode == "lasttoken":
        return (states * (places == lengths)).sum(1)
    weights = (places + skipped[:, None, None]) * filled if mode == "weightedmean" else filled
    total = weights.sum(1)
    return (states * weights).sum(1) / (total.sqrt() if mode == "mean_sqrt_len_tokens" else total)


class EmbeddingCollator(Collator[Row]):
    """In training a batch has each query, followed by its passages.

    Otherwise its inputs are each row's first text, and its further inputs the passages of the rows with a query.
    """

    def __init__(
        self, task: RetrievalTask, layout: Layout, prompts: tuple[str, str], labels: Labels, *, training: bool
    ) -> None:
        self._task, self._layout, self._prompts, self._labels = task, layout, prompts, labels
        self._training = training
        self._max_length = task.job.model.max_length
        self._skipped = [0 if layout.pools_prompt else self._length_of(prompt) for prompt in prompts]

    def _length_of(self, prompt: str) -> int:
        ids = self._task.tokenizer(prompt)["input_ids"] if prompt else []
        return len(ids) - (ids[-1] in self._task.tokenizer.all_special_ids) if ids else 0

    def measure(self, row: Row) -> Measure:
        self._task.check_kind(row, self._labels)
        if row.scored and self._labels["scored"] <= self._labels["pairs"]:
            raise RowError("the row has a score, and most of its split have a positive; keep to one kind of row")
        texts = _texts_of(row)
        lengths = list(map(len, self.encode(texts, self._max_length + 1)))
        if not min(lengths):
            raise RowError("a text has no token")
        if max(lengths) <= self._max_length:
            return Measure(sum(lengths))
        positions = self._task.positions
        needs = length_for(max(map(len, self.encode(texts, longest(positions)))), positions)
        return Measure(sum(min(length, self._max_length) for length in lengths), truncated=True, needs=needs)

    def collate(self, rows: Sequence[Row], randoms: Sequence[Random] = ()) -> Batch:
        texts, units = list(map(_texts_of, rows)), sum(map(_loss_units, rows))
        if self._training:
            inputs, tokens, padding = self._inputs([text for own in texts for text in own])
            return Batch(inputs, len(rows), units, tokens, padding, (torch.cat(list(map(_facts, rows))), self._labels))
        inputs, tokens, padding = self._inputs([own[0] for own in texts])
        # Sharded ranks must all make the second pass, with or without a passage.
        passages, *_ = self._inputs([text for own in texts for text in own[1:]] or texts[0])
        return Batch(inputs, len(rows), units, tokens, padding, (rows, self._labels), [passages])

    def _inputs(self, texts: Sequence[tuple[bool, str]]) -> tuple[Inputs, int, int]:
        """With the number of tokens, and of those that only pad."""
        ids, pads = self.encode(texts, self._max_length), self._task.pads
        sides = [[place for place, (own, _) in enumerate(texts) if own == side] for side in (False, True)]
        groups = sides if pads and self._training else [list(range(len(texts)))]
        parts = [self._texts([ids[each] for each in own], [texts[each][0] for each in own]) for own in groups]
        tokens = sum(map(len, ids))
        padding = sum(part.packed.grid.items.numel() for part in parts) - tokens if pads else 0
        return Inputs(parts, torch.from_numpy(np.concatenate(groups).argsort())), tokens, padding

    def _texts(self, ids: Sequence[list[int]], are_passages: Sequence[bool]) -> Texts:
        """The last layer computes only the states that are pooled."""
        lengths = np.array(list(map(len, ids)))
        skipped = np.minimum([self._skipped[side] for side in are_passages], lengths - 1)
        starts, stops = np.cumsum(lengths) - lengths + skipped, np.cumsum(lengths)
        if self._layout.modes == ["cls"]:
            stops = starts + 1
        elif self._layout.modes == ["lasttoken"]:
            starts = stops - 1
        outputs = np.concatenate(list(map(np.arange, starts, stops)))
        return Texts(pack(ids, outputs), Grid.of((stops - starts).tolist()), torch.from_numpy(skipped))

    def encode(self, texts: Sequence[tuple[bool, str]], limit: int) -> Any:
        prompted = [self._prompts[is_passage] + clip_text(text, limit) for is_passage, text in texts]
        prompted = list(map(str.lower, prompted)) if self._layout.lowers_case else prompted
        options = {"return_attention_mask": False, "return_token_type_ids": False}
        return self._task.tokenizer(prompted, truncation=True, max_length=limit, **options)["input_ids"]


def _texts_of(row: Row) -> list[tuple[bool, str]]:
    """Each with whether it is a passage."""
    return [*([] if row.query is None else [(False, row.query)]), *((True, text) for text in row.passages)]


def _loss_units(row: Row) -> int:
    return len(row.passages) if row.scored else len(row.positives)


def _facts(row: Row) -> Tensor:
    keys = keys_of([text for _, text in _texts_of(row)])
    labels = torch.tensor([0.0, *(row.labels or ())], dtype=torch.float64).view(torch.int64)
    return torch.stack([torch.arange(len(keys)), torch.tensor(keys[:1] * len(keys)), torch.tensor(keys), labels], 1)
