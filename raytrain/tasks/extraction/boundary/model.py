"""The boundary model. A micro-batch's loss is the sum of what gliner2 gives for each of its rows alone."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from raytrain.job import Extraction
from raytrain.models.packing import map_tensors
from raytrain.tasks.extraction.boundary import start
from raytrain.tasks.extraction.boundary.collate import BoundaryInputs
from raytrain.tasks.extraction.boundary.loss import Schedule, binary_loss, mention_losses
from raytrain.tasks.extraction.boundary.mentions import Mentions, MentionScorer
from raytrain.tasks.extraction.boundary.record_scorer import RecordScorer
from raytrain.tasks.extraction.boundary.relation_scorer import Pairs, RelationScorer, propose
from raytrain.tasks.extraction.gliner2_compat import Extractor, HeadSettings, RecordScores
from raytrain.tasks.extraction.model import ExtractionModel, States
from raytrain.tasks.spans.rows import Question

_LEAST_TAUGHT_CHANCE = 0.05
"""Guided heads are also trained on pairs of spans that are too unlikely to be proposed in prediction."""


class ScoredPairs(NamedTuple):
    pairs: Pairs
    logits: Tensor
    role_chances: Tensor


class Scores(NamedTuple):
    """All but the loss is on the CPU."""

    loss: Tensor
    terms: dict[str, Tensor]
    label_logits: Tensor
    mentions: Mentions
    relations: ScoredPairs | None
    records: list[RecordScores]


class BoundaryModel(ExtractionModel):
    boundary_head: MentionScorer
    relation_scorer: RelationScorer
    record_decoder: RecordScorer
    skips_parameters = True  # A checkpoint has the weights of both kinds of pool, and of every kind of record.

    def __init__(self, original: Extractor, settings: Extraction, questions: list[Question]) -> None:
        """`questions` are those of the corpus."""
        head: HeadSettings = original.boundary_settings
        own = not settings.like_gliner2
        sums = own and head.loss_reduction == "sum"
        heads: dict[str, Any] = {"boundary_head": MentionScorer(original.boundary_head)}
        if head.enable_relations:
            heads["relation_scorer"] = RelationScorer(original.relation_scorer, head, learns_distance=not sums)
        if head.enable_records:
            heads["record_decoder"] = RecordScorer(original.record_decoder, head, sums=sums, own_seeds=own)
        super().__init__(original, settings, heads)
        self._head, self._sums, self._scales_schedules = head, sums, own
        self._trains_relations = any(question.kind == "relation" for question in questions)
        self._trains_records = any(question.record for question in questions)
        self.begin_step(1, 1)

    @torch.no_grad()
    def init_heads(self, labels_per_task: float) -> None:
        super().init_heads(labels_per_task)
        start.expect_few(self.boundary_head, self.relation_scorer, self.record_decoder)

    @torch.no_grad()
    def init_guided(self, stand_ins: Mapping[int, int]) -> None:
        super().init_guided(stand_ins)
        start.amplify(self.boundary_head, self.relation_scorer, self.record_decoder)

    def begin_step(self, step: int, steps: int) -> None:
        self._schedule = Schedule.after(step - 1, steps, self._head, scaled=self._scales_schedules)

    def forward(self, inputs: BoundaryInputs, *, predict: bool = False) -> Tensor | Scores:
        """Ranks must call the same heads. In training their rows differ in what they ask, so the corpus decides."""
        states, head, gold, layout = self._read(inputs.prompts), self._head, inputs.gold, inputs.layout
        schedule = self._schedule if self.training else Schedule()
        has_relations = head.enable_relations and (
            self._trains_relations if self.training else len(inputs.relations.rows)
        )
        has_records = head.enable_records and (self._trains_records if self.training else bool(inputs.records))

        injected = gold.of_queries & (gold.span_draws < schedule.gold_share)
        choices = inputs.choices if predict else None
        mentions = self.boundary_head(states.words, states.fields, layout, gold.spans, injected, has_records, choices)
        terms = mention_losses(mentions, gold, layout, head, schedule, training=self.training)
        terms = {name: each * inputs.has_spans for name, each in terms.items()}
        weights = self._label_weight if self._sums else inputs.label_shares * head.classification_loss_weight
        terms["classification"] = (binary_loss(states.label_logits, inputs.prompts.label_targets) * weights).sum()
        relations, records = None, []
        if has_relations:
            terms["relation"], relations = self._relate(states, mentions, inputs)
        if has_records:
            candidates = mentions.candidates._make(each.detach() for each in mentions.candidates)
            given = mentions.halves, layout.queries.pad(states.fields), candidates, inputs.records, gold.spans
            (terms["record_object"], terms["record_field"]), records = self.record_decoder(*given, predict)

        loss = self._with_guidance(torch.stack(list(terms.values())).sum(), inputs.prompts, states)
        if not predict:
            return loss
        found = terms, states.label_logits, mentions._replace(halves=None), relations, records
        return Scores(loss, *(_on_cpu(each) for each in found))

    def _relate(self, states: States, mentions: Mentions, inputs: BoundaryInputs) -> tuple[Tensor, ScoredPairs]:
        asked, (rows, _, width) = inputs.relations, mentions.marginals.starts.shape
        least = self._head.relation_argument_proposal_threshold
        least = min(least, _LEAST_TAUGHT_CHANCE) if self.training and self._guided else least
        numbers, role_chances = propose(mentions.candidates, asked, width, self._head, least)
        if len(asked.taught):
            numbers = torch.cat([numbers, asked.taught]).unique()
        pairs = Pairs.of(numbers, width)
        logits = self.relation_scorer(states.words, states.fields, pairs, asked, inputs.layout)
        losses = binary_loss(logits, torch.isin(numbers, asked.gold).float())
        if not self._sums:
            own = asked.rows[pairs.relations]
            losses = losses / own.bincount(minlength=rows)[own]
        return losses.sum() * self._head.relation_loss_weight, ScoredPairs(pairs, logits, role_chances)


def _on_cpu(values: Any) -> Any:
    return map_tensors(values, Tensor.cpu)
