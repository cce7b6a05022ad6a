"""The preference task, as the loop sees it. Its chats, its export and its answers are those of `causal_lm`."""

from collections.abc import Iterable
from functools import cached_property
from typing import Any, NotRequired

from torch import Tensor, nn

from raytrain.errors import RowLeftOut
from raytrain.job import rates
from raytrain.tasks.causal_lm.causal_lm_task import CausalLmLabels, CausalLmTask
from raytrain.tasks.causal_lm.rows import Chat, Pair, check_row
from raytrain.tasks.contract import Batch, Task
from raytrain.tasks.fields import Record
from raytrain.tasks.outcome import Counts, Mistake, Outcome
from raytrain.tasks.preference.pairs import REFERENCE, PairParser, Preference, shown_answer
from raytrain.tasks.preference.preference_model import EQUAL, PreferenceCollator, PreferenceModel

_OF_THE_USUAL_RATE = 0.1
"""DPO may lower both answers' probabilities without limit, and at the rate for `causal_lm` it wrecks the model."""
_TIE = 1e-3
"""A difference in log-probability that changes by less than this has changed only by rounding."""
_UNIT = 10**6
"""Counts are whole numbers, so margins are counted in millionths."""


class PreferenceLabels(CausalLmLabels):
    started_from: NotRequired[dict[str, str | None]]
    """The name and the revision of the starting model, if it is on the hub."""


class PreferenceTask(CausalLmTask):
    """A row is a `Preference`, or in prediction a prompt."""

    @cached_property
    def _pairs(self) -> PairParser:
        return PairParser(self.job)

    def default_rates(self, steps: int) -> rates.Rates:
        rate = rates.decoder_rate(rates.Shape.of(self.config.get_text_config()).width) * _OF_THE_USUAL_RATE
        chosen = rates.settled(rate, rate, lora=bool(self.job.train.lora.rank)).encoder_lr
        return rates.Rates(chosen, chosen)

    def parse(self, record: Record) -> Any:
        return self._pairs.parse(record)

    def check_row(self, row: Any, split: str) -> None:
        if not isinstance(row, Preference):
            return super().check_row(row, split)
        for side in (row.chosen, row.rejected):
            super().check_row(side, "train")
        if row.chosen == row.rejected:
            raise RowLeftOut(EQUAL)

    def input_of(self, row: Any) -> object:
        return super().input_of(row.chosen)

    def gather_labels(self, rows: Iterable[Any]) -> list[str]:
        return super().gather_labels(row.chosen for row in rows)

    def merge_labels(self, parts: Iterable[list[str]], training: CausalLmLabels | None = None) -> CausalLmLabels:
        labels = super().merge_labels(parts, training)
        if training or self.model_folder:
            return labels
        return PreferenceLabels(
            forms=labels["forms"], started_from=self.job.model.model_dump(include={"name", "revision"})
        )

    def started_from(self, labels: Any) -> dict[str, object] | None:
        return dict(labels["started_from"]) if "started_from" in labels else None

    def describe_task(self, labels: CausalLmLabels) -> str:
        return super().describe_task(labels).replace("causal_lm, on", "preference, by DPO on")

    def preview_row(self, row: Any, labels: CausalLmLabels) -> tuple[str, str]:
        asked, chosen = super().preview_row(row.chosen, labels)
        return asked, f"{chosen} over {super().preview_row(row.rejected, labels)[1]}"

    def collator(self, labels: CausalLmLabels, *, training: bool) -> PreferenceCollator:
        answers = self.sequence_collator(labels, training=False)
        return PreferenceCollator(answers, self.job.model.max_length, self.positions, pads=self.pads)

    @property
    def dropout(self) -> float | None:
        """None by default, since the reference has none."""
        return self.job.model.dropout or 0.0

    def wrap(self, network: Any) -> PreferenceModel:
        return PreferenceModel(network, self.job.preference.beta)

    def annotator(self, labels: CausalLmLabels, *, training: bool) -> Task:
        return self

    def annotate(self, model: nn.Module, batch: Batch, *, training: bool) -> list[Record]:
        return [{REFERENCE: each} for each in model(batch.inputs, "scores")[1].tolist()]

    def evaluate(self, model: nn.Module, batch: Batch) -> tuple[Tensor, list[Outcome]]:
        loss, differences = model(batch.inputs, "scores")
        return loss, list(map(self._outcome, batch.references, differences.tolist()))

    def _outcome(self, row: Preference, difference: float) -> Outcome:
        gain = difference - row.reference
        verdict = "tie" if abs(gain) < _TIE else "chosen" if gain > 0 else "rejected"
        margin = 0.0 if verdict == "tie" else self.job.preference.beta * gain
        counts = Counts({("pairs",): 1, (verdict,): 1, ("likelier",): difference > 0})
        counts["margin", "gained" if margin > 0 else "lost"] = round(abs(margin) * _UNIT)
        answers = [shown_answer(row.chosen)], [shown_answer(row.rejected)]
        asked = row.chosen.question.messages[-1]["content"] if isinstance(row.chosen, Chat) else row.chosen[0]
        return Outcome(asked, verdict, counts, {"margin": margin}, Mistake(-margin, *answers) if margin < 0 else None)

    def metric_names(self, labels: CausalLmLabels) -> list[str]:
        return ["accuracy", "margin", "chosen_likelier"]

    def metrics(self, counts: Counts, labels: CausalLmLabels) -> dict[str, Any]:
        if not (pairs := counts["pairs",]):
            return {}
        return {
            "accuracy": (counts["chosen",] + counts["tie",] / 2) / pairs,
            "margin": (counts["margin", "gained"] - counts["margin", "lost"]) / _UNIT / pairs,
            "chosen_likelier": counts["likelier",] / pairs,
            "chance": 0.5,
        }

    def parse_input(self, record: Record, labels: CausalLmLabels) -> Any:
        check_row(row := self._pairs.prompt(record), needs_answer=False)
        return row.question.unanswered if isinstance(row, Chat) else Pair(str(row[0]), None)
