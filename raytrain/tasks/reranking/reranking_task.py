"""The reranking task, as the loop sees it."""

from collections.abc import Iterable, Sequence
from functools import cached_property, partial
from itertools import chain
from typing import Any

from torch import Tensor, nn
from transformers import AutoModelForSequenceClassification, PreTrainedConfig

from raytrain.errors import RowError, UserError
from raytrain.job import rates
from raytrain.models.transformers_compat import optional_file
from raytrain.storage.files import read_json
from raytrain.tasks.contract import Batch, Card, Step, Task
from raytrain.tasks.embedding.embedding_task import EmbeddingTask
from raytrain.tasks.embedding.spec import EMBEDDING
from raytrain.tasks.encoder_task import head_for
from raytrain.tasks.fields import Record
from raytrain.tasks.outcome import Counts, Mistake, Outcome
from raytrain.tasks.reranking import relevance
from raytrain.tasks.reranking.reranking_model import RerankingCollator, RerankingModel, step_loss
from raytrain.tasks.retrieval import scores
from raytrain.tasks.retrieval.rows import Row, keys_of, read_row
from raytrain.tasks.retrieval.task import Labels, RetrievalTask
from raytrain.tasks.retrieval.whole_step import whole_step

_MINED_BY_DEFAULT = 5
_OF_A_NEW_HEADS_RATE = 1 / 3
"""A reranker that is trained already has most of its way behind it."""
_IDENTITY, _SIGMOID = "torch.nn.modules.linear.Identity", "torch.nn.modules.activation.Sigmoid"


class RerankingTask(RetrievalTask):
    auto_class = AutoModelForSequenceClassification
    keeps_groups = True

    @property
    def has_trained_head(self) -> bool:
        return super().has_trained_head and self.config.num_labels == 1

    def default_rates(self, steps: int) -> rates.Rates:
        if not self.has_trained_head:
            return super().default_rates(steps)
        rate = rates.encoder_rate(rates.Shape.of(self.config), steps) * _OF_A_NEW_HEADS_RATE
        return rates.settled(rate, rate, lora=bool(self.job.train.lora.rank))

    def parse(self, record: Record) -> Row:
        return read_row(record, self.job.data.fields, documents_match=False)

    def check_row(self, row: Row, split: str) -> None:
        super().check_row(row, "validation" if split == "test" and row.query is None else split)

    def merge_labels(self, parts: Iterable[Labels], training: Labels | None = None) -> Labels:
        labels, mining = super().merge_labels(parts, training), self.job.mining
        self.annotator(labels, training=not training)  # So that a bad mining.model is refused now.
        if training:
            return labels
        if not (labels["negatives"] or labels["low"] < labels["high"] or self._mined(labels, training=True)):
            cause = "no row has a negative, and mining.negatives is 0" if labels["pairs"] else "all labels are the same"
            raise UserError(f"data.train: there is nothing to tell apart, as {cause}")
        if (mining.negatives or self.job.data.corpus) and not labels["pairs"]:
            key = "mining.negatives" if mining.negatives else "data.corpus"
            raise UserError(f"{key}: negatives are mined for rows with a positive, and these have labels")
        return labels

    def _mined(self, labels: Labels, *, training: bool) -> int:
        """Held-out rows that bring their own candidates are scored on those."""
        asked, lacks = self.job.mining.negatives, not (labels["negatives"] or labels["scored"])
        if not (labels["pairs"] and (lacks or training)):
            return 0
        return _MINED_BY_DEFAULT * (lacks or bool(self.job.data.corpus)) if asked is None else asked

    def annotator(self, labels: Labels, *, training: bool) -> Task | None:
        if not (count := self._mined(labels, training=training)):
            return None
        return self._miner.for_job(self._miner.job.replace({"mining.negatives": count}))

    @cached_property
    def _miner(self) -> EmbeddingTask:
        values = {"task": EMBEDDING.name, "model": {"name": self.job.mining.model or EMBEDDING.model}}
        miner = EmbeddingTask(self.job.replace(values | {"mining.model": None, "train.lora": {}}))
        try:
            miner = miner.with_values(miner.chosen_values())
            miner.signature()
        except UserError as error:
            raise UserError(f"mining.model: {str(error).removeprefix('model.name: ')}") from None
        return miner

    def describe_task(self, labels: Labels) -> str:
        mined = f", and {count} mined negatives for each row" if (count := self._mined(labels, training=True)) else ""
        return f"reranking, from {relevance.describe(labels)}{mined}; a step takes whole queries"

    def preview_row(self, row: Row, labels: Labels) -> tuple[str, str]:
        ids = self.collator(labels, training=True).encode([row], self.job.model.max_length)["input_ids"][0]
        answer = f"{relevance.targets_of(row, labels)[0]:.3g}"
        return self.tokenizer.decode(ids), answer + f", of {len(row.passages)} passages" * (len(row.passages) > 1)

    def collator(self, labels: Labels, *, training: bool) -> RerankingCollator:
        return RerankingCollator(self, labels, training=training)

    @cached_property
    def _gives_logits(self) -> bool:
        """Whether `CrossEncoder` answers so for the starting model. It has kept that in three places over time."""
        file = optional_file(self.model_name, "config_sentence_transformers.json", self.job.model.revision)
        stored = self.stored_config
        places = (read_json(file) if file else {}), stored.get("sentence_transformers") or {}
        names = [*(each.get("activation_fn") for each in places), stored.get("sbert_ce_default_activation_function")]
        return str(next(filter(None, names), "")).endswith(".Identity")

    def head_config(self, labels: Labels) -> PreTrainedConfig:
        activation = {"activation_fn": _IDENTITY if self._gives_logits else _SIGMOID}
        return self.classifier_config(head_for(["score"]) | {"problem_type": None, "sentence_transformers": activation})

    def wrap(self, original: Any, labels: Labels, *, is_export: bool) -> RerankingModel:
        return RerankingModel(original)

    def step(self, batches: Sequence[Batch], step: Step) -> Tensor:
        return whole_step(
            batches, step, lambda batch: step.forward(batch, predict=True)[1][:, 0], partial(step_loss, step)
        )

    def evaluate(self, model: nn.Module, batch: Batch) -> tuple[Tensor, list[Outcome]]:
        """The loss is that of each passage alone, since a query's rows may lie in several batches."""
        (loss, logits), (rows, labels) = model(batch.inputs, predict=True), batch.references
        parts = logits[:, 0].cpu().split([len(row.passages) for row in rows])
        return loss, [self._outcome(row, own, labels) for row, own in zip(rows, parts, strict=True)]

    def _outcome(self, row: Row, logits: Tensor, labels: Labels) -> Outcome:
        found = (logits if self._gives_logits else logits.sigmoid()).tolist()
        outcome = Outcome([row.query, *row.passages], max(found), Counts(), found if found[1:] else None)
        if not row.labels:
            return outcome
        targets = relevance.targets_of(row, labels)
        miss, worst = (float(each) for each in (logits.sigmoid() - targets).abs().max(0))
        mistake = None
        if miss > 0.5:
            place = int(worst)
            mistake = Mistake(
                miss, [f"{targets[place]:.2f}: {row.passages[place]}"], [f"{logits[place].sigmoid():.2f}"]
            )
        value = list(zip(keys_of(row.passages), logits.tolist(), targets.tolist(), strict=True))
        return outcome._replace(mistake=mistake, value=value, group=row.query and row.query.strip())

    def metric_names(self, labels: Labels) -> list[str]:
        return ["map", "mrr", "ndcg_at_10"]

    def metrics(self, counts: Counts, labels: Labels) -> dict[str, Any]:
        return {}

    def group_metrics(self, groups: Sequence[Sequence[Any]], labels: Labels) -> dict[str, float]:
        queries = [_scores_of(chain.from_iterable(values), labels) for values in groups]
        return scores.means(queries) | {"queries_without_answer": sum(not each["map"] for each in queries)}

    def parse_input(self, record: Record, labels: Labels) -> Row:
        if (row := super().parse_input(record, labels)).query is None:
            raise RowError("a reranker scores a 'query' with a 'document', or with a list of 'documents'")
        return row._replace(labels=None, scored=False)

    def card(self, labels: Labels) -> Card:
        code = """
from sentence_transformers import CrossEncoder

prediction = CrossEncoder(folder).rank(text, ["One passage.", "Another."])
"""
        return Card("sentence-transformers", "text-ranking", code)

    def graph_inputs(self) -> str:
        return 'texts = [("Your query.", "One passage."), ("Your query.", "Another.")]'

    def graph_answer(self, labels: Labels) -> tuple[str, str]:
        scores = "outputs[0][:, 0]" if self._gives_logits else "(1 / (1 + np.exp(-outputs[0][:, 0])))"
        return f"prediction = {scores}.tolist()", "A higher score means a more relevant passage."


def _scores_of(candidates: Iterable[tuple[int, float, float]], labels: Labels) -> dict[str, float]:
    """A passage that is listed twice counts once, at its higher label. In a tie, the better passage comes last."""
    distinct = {key: (-logit, target) for key, logit, target in sorted(candidates, key=lambda each: each[2])}
    gains = {rank: target for rank, (_, target) in enumerate(sorted(distinct.values()), 1)}
    relevant = [rank for rank, target in gains.items() if relevance.is_relevant(target, labels)]
    found = {"map": scores.average_precision(relevant), "mrr": scores.reciprocal_rank(relevant)}
    return found | {"ndcg_at_10": scores.ndcg(gains)}
