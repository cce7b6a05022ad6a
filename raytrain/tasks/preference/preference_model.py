"""DPO on a causal language model, and the batches that it takes.

The loss needs only the difference of the two answers' log-probabilities. So the tokens that they begin with in common
are computed once, with the prompt, and never reach the output layer.
"""

from collections.abc import Sequence
from itertools import chain, takewhile
from random import Random
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from raytrain.data.passes import Measure
from raytrain.errors import RowLeftOut
from raytrain.models import decoder
from raytrain.models.packing import Grid
from raytrain.tasks.causal_lm.causal_lm_model import CausalLmCollator, CausalLmModel, Inputs, Predicted
from raytrain.tasks.causal_lm.rows import Row
from raytrain.tasks.contract import Batch, Collator
from raytrain.tasks.lengths import length_for
from raytrain.tasks.preference.pairs import Preference

EQUAL = "its two answers are the same"
_EQUAL_WHEN_CUT = "its two answers do not differ within model.max_length"


class PairInputs(NamedTuple):
    tokens: Inputs
    answers: Grid
    """The predicted tokens of each answer: a row's chosen one, and then its rejected one."""
    references: Tensor


class PreferenceModel(CausalLmModel):
    def __init__(self, network: Any, beta: float) -> None:
        super().__init__(network)
        self._beta = beta

    def forward(self, inputs: Any, wanted: str = "loss") -> Any:
        """With `scores`, it also gives each row's difference in log-probability."""
        if not isinstance(inputs, PairInputs):
            return super().forward(inputs, "answers")
        losses = decoder.token_losses(self.network, inputs.tokens.rows, inputs.tokens.targets, summed=False).losses
        assert losses is not None
        sums = (inputs.answers.pad(losses) * inputs.answers.filled).sum(1)
        differences = sums[1::2] - sums[::2]
        loss = -functional.logsigmoid(self._beta * (differences - inputs.references)).sum()
        return loss if wanted == "loss" else (loss, differences)


class PreferenceCollator(Collator[Any]):
    """A row that is no `Preference` is a prompt to answer."""

    def __init__(self, answers: CausalLmCollator, max_length: int, positions: int | None, *, pads: bool) -> None:
        self._answers, self._max_length, self._positions, self._pads = answers, max_length, positions, pads

    def measure(self, row: Preference | Row) -> Measure:
        if not isinstance(row, Preference):
            return self._answers.measure(row)
        whole = self._differing(row)
        if not any(whole):
            raise RowLeftOut(EQUAL)
        length = max(len(ids) for side in whole for ids, _ in side)
        needs = length_for(length, self._positions) if length > self._max_length else {}
        chosen, rejected = map(self._cut, whole)
        if not (chosen and rejected):
            raise RowLeftOut(_EQUAL_WHEN_CUT).needing(needs)
        sides = [self._answers.measure(side) for side in (row.chosen, row.rejected)]
        for side in sides:
            needs |= {key: max(value, needs.get(key, 0)) for key, value in side.needs.items()}
        tokens = sum(len(ids) for ids, _ in chosen + rejected) - (0 if self._pads else _agreeing(chosen, rejected))
        remarks = list(dict.fromkeys(each for side in sides for each in side.remarks))
        return Measure(tokens, length > self._max_length, remarks=remarks, needs=needs)

    def collate(self, rows: Sequence[Any], randoms: Sequence[Random] = ()) -> Batch:
        if not isinstance(rows[0], Preference):
            return self._answers.collate(rows)
        sides = [self._cut(side) for row in rows for side in self._differing(row)]
        sequences = [each for side in sides for each in side]
        answers = Grid.of([sum(len(places) for _, places in side) for side in sides])
        inputs = PairInputs(self._answers.inputs(sequences, []), answers, torch.tensor([row.reference for row in rows]))
        lengths = [len(ids) for ids, _ in sequences]
        padding = len(lengths) * max(lengths) - sum(lengths) if self._pads else 0
        return Batch(inputs, len(rows), len(rows), sum(lengths), padding, rows)

    def _differing(self, row: Preference) -> tuple[list[Predicted], list[Predicted]]:
        """Returns each answer's sequences, without the predictions that both have and that would cancel."""
        chosen, rejected = (
            list[Predicted]((ids, [*chain(*answers)]) for ids, answers in self._answers.sequences(side))
            for side in (row.chosen, row.rejected)
        )
        while chosen and rejected and chosen[0] == rejected[0]:
            chosen, rejected = chosen[1:], rejected[1:]
        if chosen and rejected:
            common = {*range(_agreeing(chosen, rejected))}.intersection(chosen[0][1], rejected[0][1])
            if all(len(side[0][1]) > len(common) for side in (chosen, rejected)):  # Or one only continues the other.
                for side in (chosen, rejected):
                    side[0] = side[0][0], [place for place in side[0][1] if place not in common]
        return chosen, rejected

    def _cut(self, side: Sequence[Predicted]) -> list[Predicted]:
        limit = self._max_length
        cut = [(ids[:limit], [place for place in places if place < limit]) for ids, places in side]
        return [(ids, places) for ids, places in cut if places]


def _agreeing(one: Sequence[Predicted], other: Sequence[Predicted]) -> int:
    """Counts the tokens that the two sides begin with in common."""
    return sum(takewhile(bool, map(int.__eq__, one[0][0], other[0][0])))
