"""The embedding task, as the loop sees it."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AutoModel, PreTrainedConfig

from raytrain.errors import UserError
from raytrain.job import rates
from raytrain.tasks.contract import Batch, Card, Step, Task
from raytrain.tasks.correlation import correlations
from raytrain.tasks.embedding.embedding_model import EmbeddingCollator, EmbeddingModel, SentenceNetwork
from raytrain.tasks.embedding.layout import Layout, dense_weights
from raytrain.tasks.embedding.losses import Similarity, cosent, in_batch_loss, order_loss
from raytrain.tasks.embedding.search import Index, search_scores
from raytrain.tasks.fields import Record
from raytrain.tasks.lengths import longest
from raytrain.tasks.outcome import Counts, Outcome
from raytrain.tasks.retrieval.rows import MINED, Row, read_row
from raytrain.tasks.retrieval.task import Labels, RetrievalTask
from raytrain.tasks.retrieval.whole_step import whole_step

_COSINE_SCALE = 20.0


class EmbeddingTask(RetrievalTask):
    auto_class = AutoModel

    @cached_property
    def layout(self) -> Layout:
        return Layout.of(self.model_name, self.job.model.revision, self.config.get_text_config().hidden_size)

    @property
    def _prompts(self) -> tuple[str, str]:
        query, document = self.job.embedding.query_prompt, self.job.embedding.document_prompt
        return (
            self.layout.prompt("query") if query is None else query,
            self.layout.prompt("document", "passage", "corpus") if document is None else document,
        )

    @property
    def similarity(self) -> Similarity:
        keys, whole = self.job.embedding, self.layout.size(self.config.get_text_config().hidden_size)
        if max(keys.matryoshka, default=0) > whole:
            raise UserError(f"embedding.matryoshka: the model's vectors have only {whole} numbers")
        by_cosine = not self.layout.uses_dot_product
        scale = keys.scale or (_COSINE_SCALE if by_cosine else 1.0)
        return Similarity(sorted({whole, *keys.matryoshka}, reverse=True), by_cosine, scale)

    def signature(self) -> list[object]:
        return [super().signature(), self._prompts, self.layout.lowers_case, self.similarity.sizes[0]]

    def chosen_values(self) -> Mapping[str, object]:
        """The model's own length comes first. Newer releases of its library keep that with the tokenizer."""
        if not self.layout.is_stored:
            return super().chosen_values()
        own = self.layout.max_length or self.tokenizer.model_max_length
        return {"model.max_length": min(own, longest(self.positions))}

    @property
    def has_trained_head(self) -> bool:
        return self.layout.is_stored

    def default_rates(self, steps: int) -> rates.Rates:
        rate = rates.encoder_rate(rates.Shape.of(self.config), steps)
        return rates.settled(rate, rate, lora=bool(self.job.train.lora.rank))

    def parse(self, record: Record) -> Row:
        return read_row(record, self.job.data.fields, documents_match=True)

    def merge_labels(self, parts: Iterable[Labels], training: Labels | None = None) -> Labels:
        labels = super().merge_labels(parts, training)
        if not training and _has_scores(labels):
            if labels["low"] == labels["high"]:
                raise UserError(f"data.train: there is nothing to tell apart, as every score is {labels['low']:g}")
            if self.job.mining.negatives:
                raise UserError("mining.negatives: they are mined for rows with a positive, and these have scores")
        return labels

    def describe_task(self, labels: Labels) -> str:
        vector = f"{self.similarity.sizes[0]} numbers, pooled by {' and '.join(self.layout.modes)}"
        if _has_scores(labels):
            return f"embedding, of {vector}; pairs with a higher score become more similar"
        return f"embedding, of {vector}; a query must find its positive among all passages of its step"

    def preview_row(self, row: Row, labels: Labels) -> tuple[str, str]:
        texts = [(False, row.query or ""), (True, row.passages[0])]
        ids = self.collator(labels, training=True).encode(texts, self.job.model.max_length)
        query, passage = self.tokenizer.batch_decode(ids)
        if row.scored and row.labels:
            return f"{query} | {passage}", f"{row.labels[0]:g}"
        return query, passage + f", of {len(row.passages)} passages" * (len(row.passages) > 1)

    def collator(self, labels: Labels, *, training: bool) -> EmbeddingCollator:
        return EmbeddingCollator(self, self.layout, self._prompts, labels, training=training)

    def head_config(self, labels: Labels) -> PreTrainedConfig:
        return self.config_with({"use_cache": False} if hasattr(self.config, "use_cache") else {})

    def wrap(self, original: Any, labels: Labels, *, is_export: bool) -> EmbeddingModel:
        return EmbeddingModel(original, self.layout)

    def build_model(self, labels: Labels, export: Path | None = None) -> EmbeddingModel:
        return self._with_dense(super().build_model(labels, export), export or self.model_name)

    def model_around_graph(self, labels: Labels) -> EmbeddingModel:
        return self._with_dense(super().model_around_graph(labels), self.model_name)

    def _with_dense(self, model: nn.Module, source: str | Path) -> EmbeddingModel:
        assert isinstance(model, EmbeddingModel)
        for path, layer in model.dense.items():
            layer.load_state_dict(dense_weights(source, path, self.job.model.revision))
        return model

    def graph_network(self, labels: Labels) -> SentenceNetwork:
        return SentenceNetwork(super().graph_network(labels), self.model_around_graph(labels))

    def step(self, batches: Sequence[Batch], step: Step) -> Tensor:
        loss = order_loss if _has_scores(batches[0].references[1]) else in_batch_loss
        return whole_step(batches, step, step.forward, partial(loss, self.similarity, step))

    def annotator(self, labels: Labels, *, training: bool) -> Task | None:
        return self if training and self.job.mining.negatives else None

    def annotate(self, model: nn.Module, batch: Batch, *, training: bool) -> list[Record]:
        """Held-out rows get the nearest passages whatever the margin, since a reranker will meet those."""
        rows, mining = batch.references[0], self.job.mining
        margin = mining.margin if training else None
        found = batch.index.negatives(rows, model(batch.inputs), mining.negatives, margin)
        return [{MINED: own} for own in found]

    def searches(self, labels: Labels) -> bool:
        return not _has_scores(labels)

    def passages_of(self, rows: Iterable[Row]) -> list[Row]:
        texts = {text.strip(): text for row in rows for text in row.passages}
        return [Row(None, [text]) for text in texts.values()]

    def embed(self, model: nn.Module, batch: Batch) -> Any:
        return model(batch.inputs)

    def index_of(self, rows: Iterable[Row], passages: Sequence[Row], vectors: Tensor) -> Index:
        return Index(rows, [row.passages[0] for row in passages], vectors, self.similarity)

    def evaluate(self, model: nn.Module, batch: Batch) -> tuple[Tensor, list[Outcome]]:
        """Without an index, a query is searched for among the batch's own passages."""
        (rows, labels), firsts = batch.references, model(batch.inputs)
        if batch.index:
            found: tuple[Tensor, list[Outcome]] = batch.index.judge(rows, firsts)
            return found
        passages = model(batch.further_inputs[0])
        texts = [text for row in rows if row.query is not None for text in row.passages]
        if texts and not _has_scores(labels):
            return Index(rows, texts, passages, self.similarity).judge(rows, firsts)
        outcomes = list(map(_outcome_of_scores, rows, self._similarities(rows, firsts, passages)))
        return firsts.new_zeros(()), outcomes  # Their loss is no sum, so `group_metrics` gives it.

    def _similarities(self, rows: Sequence[Row], firsts: Tensor, passages: Tensor) -> list[list[float]]:
        similarity, counts = self.similarity, [len(row.passages) * (row.query is not None) for row in rows]
        firsts, passages = (similarity.cut(each, similarity.sizes[0]).cpu() for each in (firsts, passages))
        return [
            (own @ first).tolist() for first, own in zip(firsts, passages[: sum(counts)].split(counts), strict=True)
        ]

    def metric_names(self, labels: Labels) -> list[str]:
        if _has_scores(labels):
            return ["spearman", "pearson"]
        return ["ndcg_at_10", "mrr", "recall_at_10", *(f"ndcg_at_10_of_{size}" for size in self.similarity.sizes[1:])]

    def metrics(self, counts: Counts, labels: Labels) -> dict[str, Any]:
        return {}

    def group_metrics(self, groups: Sequence[Sequence[Any]], labels: Labels) -> dict[str, float]:
        if not _has_scores(labels):
            return search_scores(groups)
        gold, found = np.array([*chain.from_iterable(chain.from_iterable(groups))]).T.copy()
        loss = cosent(torch.from_numpy(self.similarity.scale * found), torch.from_numpy(gold))
        return {"loss": loss.item(), **correlations(gold, found)}

    def parse_input(self, record: Record, labels: Labels) -> Row:
        return super().parse_input(record, labels)._replace(labels=None, scored=False)

    def predict(self, model: nn.Module, batch: Batch, rows: Sequence[Row]) -> list[dict[str, Any]]:
        vectors = model(batch.inputs)
        predicted: list[dict[str, Any]] = [{"prediction": each} for each in vectors.tolist()]
        if any(row.query is not None and row.passages for row in rows):
            for own, found in zip(
                predicted, self._similarities(rows, vectors, model(batch.further_inputs[0])), strict=True
            ):
                own |= {"similarities": found} if found else {}
        return predicted

    def export(self, weights: Mapping[str, Tensor], labels: Labels, folder: Path) -> None:
        def below(prefix: str) -> dict[str, Tensor]:
            return {name.removeprefix(prefix): each for name, each in weights.items() if name.startswith(prefix)}

        super().export(below("encoder."), labels, folder)
        dense = {path: below(f"dense.{path}.") for kind, path, _ in self.layout.after_pooling if kind == "Dense"}
        query, document = self._prompts
        self.layout.write(folder, dense, self.job.model.max_length, query=query, document=document)

    def card(self, labels: Labels) -> Card:
        code = """
from sentence_transformers import SentenceTransformer

model = SentenceTransformer(folder)
passages = ["One passage.", "Another."]
prediction = model.similarity(model.encode_query(text), model.encode_document(passages))
"""
        sizes = " or ".join(map(str, self.similarity.sizes[1:]))
        return Card("sentence-transformers", "sentence-similarity", code, sizes and f"`truncate_dim` may be {sizes}.")

    def graph_inputs(self) -> str:
        query, document = self._prompts
        texts = [f"{query}Your query.", f"{document}One passage."]
        return f"texts = {texts!r}" + "\ntexts = [text.lower() for text in texts]" * self.layout.lowers_case

    def graph_answer(self, labels: Labels) -> tuple[str, str]:
        remark = "Each text gets a vector." + " Begin queries and passages as the example does." * any(self._prompts)
        if any(self._prompts) and not self.layout.pools_prompt:
            remark += " The graph pools those first words too, which raytrain and sentence-transformers leave out."
        return "prediction = outputs[1].tolist()", remark


def _has_scores(labels: Labels) -> bool:
    return labels["scored"] > labels["pairs"]


def _outcome_of_scores(row: Row, found: list[float]) -> Outcome:
    shown = [*filter(None, [row.query]), *row.passages]
    if not row.labels:
        return Outcome(shown, found, Counts())
    return Outcome(shown, found, Counts(), value=list(zip(row.labels, found, strict=True)))
