"""A causal language model as the loop runs it, and the batches that it takes."""

from collections.abc import Sequence
from random import Random
from typing import Any, Literal, NamedTuple

from torch import Tensor, nn
from transformers import PreTrainedConfig

from raytrain.data.passes import Measure
from raytrain.errors import RowError, RowLeftOut
from raytrain.job import Job
from raytrain.models import decoder
from raytrain.models.causal_attention import Shared, share
from raytrain.models.packing import Packed, indices, pack
from raytrain.tasks.base_models import GeneratingModel
from raytrain.tasks.causal_lm.parse import STORED, STORED_ANSWERS
from raytrain.tasks.causal_lm.rows import Chat, Pair, Row, Text, Tokens, answer_of
from raytrain.tasks.causal_lm.template import Template
from raytrain.tasks.contract import Batch, Collator, largest_stack
from raytrain.tasks.lengths import length_for, longest, rounded_up
from raytrain.tasks.long_rows import lay_windows, passes_over

CUT, REMOVED = "cut by model.max_length", "removed by model.max_length"
TOO_LONG_TO_GENERATE = "longer than causal_lm.max_new_tokens"
UNANSWERED = "that end in turns after the last answer, which are not trained"
_NO_ROOM = "the prompt fills model.max_length, which removes the whole answer"
_SHOWN = 200
Predicted = tuple[list[int], Sequence[int]]
"""Tokens, and the places of those that are predicted."""


class Inputs(NamedTuple):
    rows: Shared | Packed
    targets: Tensor
    """The token after each of the rows' `outputs`."""
    prompts: list[list[int]]
    """Outside training, each row has a prompt to generate from. That of a text is empty."""


class CausalLmModel(GeneratingModel):
    """All of the network counts as the encoder, and so learns at one rate."""

    def __init__(self, network: Any) -> None:
        super().__init__(network, network)
        self.skips_parameters = not decoder.can_pack(network.config)  # As a router's bias, or cross-attention.
        self._is_multimodal = network.config.get_text_config() is not network.config
        if self._is_multimodal:  # Such as a vision tower, which never runs, and would only decay.
            used = {*self._text_model.parameters(), *self.classifier.parameters()}
            for parameter in {*network.parameters()} - used:
                parameter.requires_grad_(False)

    @property
    def _text_model(self) -> Any:
        return self.network.get_decoder() if self._is_multimodal else self.network

    def layers(self) -> nn.ModuleList:
        return largest_stack(self._text_model)

    def forward(self, inputs: Inputs, wanted: Literal["loss", "scores", "answers"] = "loss") -> Any:
        if wanted == "answers":
            return decoder.generate(self.network, inputs.prompts, inputs.targets.device, sharded=self.sharded)
        found = decoder.token_losses(self.network, inputs.rows, inputs.targets)
        return found.loss if wanted == "loss" else found


def positions_of(config: PreTrainedConfig) -> int | None:
    """Says how many tokens the model takes, if there is a limit."""
    text = config.get_text_config()
    limits = (getattr(text, name, None) for name in ("max_position_embeddings", "max_seq_len"))
    return next((limit for limit in limits if isinstance(limit, int) and limit > 0), None)


def most_new_tokens(job: Job, config: PreTrainedConfig) -> int:
    """A prompt and its answer must fit the model's positions together. If need be, each gets half."""
    wanted, positions = job.causal_lm.max_new_tokens, positions_of(config)
    return min(wanted, max(positions - job.model.max_length, positions // 2)) if positions else wanted


class CausalLmCollator(Collator[Row]):
    def __init__(
        self, job: Job, config: PreTrainedConfig, template: Template, *, makes_chats: bool, training: bool
    ) -> None:
        self._max_length, self._generates = job.model.max_length, job.causal_lm.generate
        self._most_new = most_new_tokens(job, config)
        self._job = job
        self._positions = positions = positions_of(config)
        self._longest_prompt = min(self._max_length, positions - self._most_new) if positions else self._max_length
        self._vocabulary_size = getattr(config.get_text_config(), "vocab_size", None)
        self._packs = decoder.can_pack(config)
        self._template = template
        self._makes_chats = makes_chats
        self._training = training

    def measure(self, row: Row) -> Measure:
        sequences = self.sequences(row)
        for ids, answers in sequences:
            if self._vocabulary_size and max(ids, default=0) >= self._vocabulary_size:
                raise RowError(f"the tokenizer gives the token {max(ids)}, for which the model has no embedding")
            if len(ids) < 1 + bool(answers) or (answers and not answers[0].start):
                raise RowError("the text or prompt has no token")
        remarks = self._template.remarks(self._as_read(row))
        if not answers:
            is_cut = len(ids) > self._longest_prompt
            needs = length_for(len(ids), self._positions) if is_cut else {}
            return Measure(min(len(ids), self._longest_prompt), is_cut, remarks=remarks, needs=needs)
        if isinstance(row, Text | Tokens):
            windows = [({STORED: window}, len(window)) for window in self._windows(ids)]
            return Measure(len(ids), windows=windows if len(windows) > 1 else ())
        remarks += [UNANSWERED] * (isinstance(row, Chat) and row.answers[-1] < len(row.messages) - 1)
        return self._measure_answers(sequences)._replace(remarks=remarks)

    def _measure_answers(self, sequences: Sequence[Tokens]) -> Measure:
        limit, length = self._max_length, max(len(ids) for ids, _ in sequences)
        answers = [(answer, ids[answer.start : answer.stop]) for ids, own in sequences for answer in own]
        needs = length_for(length, self._positions) if length > limit else {}
        if (longest_answer := max(len(ids) for _, ids in answers)) > self._most_new + 1:
            needs["causal_lm.max_new_tokens"] = min(rounded_up(longest_answer), longest(self._positions))
        kept = [each for each in sequences if each.answers[0].start < limit]
        if self._training and not kept:
            raise RowLeftOut(_NO_ROOM).needing(needs)
        lost = [(CUT if answer.start < limit else REMOVED, ids) for answer, ids in answers if answer.stop > limit]
        generates, (last, last_ids) = self._generates and not self._training, answers[-1]
        if generates and len(last) > self._most_new + 1 and last.stop <= limit:
            lost.append((TOO_LONG_TO_GENERATE, last_ids))
        windows = [
            ({STORED: ids[:limit], STORED_ANSWERS: [(each.start, each.stop) for each in own]}, min(len(ids), limit))
            for ids, own in (kept if len(sequences) > 1 else ())
        ]
        return Measure(
            tokens=sum(min(len(ids), limit) for ids, _ in sequences),
            truncated=length > limit or (generates and last.start > self._longest_prompt),
            labels=["answer"] * len(answers),
            lost_labels=[(why, self._template.spell(ids)[:_SHOWN]) for why, ids in lost],
            windows=windows,
            needs=needs,
        )

    def _windows(self, ids: list[int]) -> list[list[int]]:
        """Each window begins with the last token of the one before, so that every token of a text is predicted."""
        return [ids[window.span] for window in lay_windows(len(ids), self._max_length, 1)]

    def collate(self, rows: Sequence[Row], randoms: Sequence[Random] = ()) -> Batch:
        by_row = list(map(self._sequences, rows))
        sequences = [each for own in by_row for each in own]
        lengths = [len(ids) for ids, _ in sequences]
        prompts = [] if self._training else [self._prompt(row) for row in rows]
        inputs = [self.inputs(sequences[each], prompts) for each in passes_over(lengths, self._job, len(rows))]
        targets = [[ids[place] for ids, trained in own for place in trained] for own in by_row]
        padding = 0 if self._packs else len(lengths) * max(lengths) - sum(lengths)
        read = [] if self._training else list(map(self._as_read, rows))
        expected = [self._template.expected(row) if self._generates else None for row in read]
        references = () if self._training else (rows, targets, read, expected)
        return Batch(inputs[0], len(rows), sum(map(len, targets)), sum(lengths), padding, references, inputs[1:])

    def _sequences(self, row: Row) -> list[Predicted]:
        """Preparation has cut the training rows into windows. Any other is cut here, and scored whole."""
        sequences, limit = self.sequences(row), self._max_length
        if isinstance(row, Text) and not self._training:
            return [(window, range(1, len(window))) for window in self._windows(sequences[0].ids)]
        return [(ids[:limit], [place for each in own for place in each if place < limit]) for ids, own in sequences]

    def inputs(self, sequences: Sequence[Predicted], prompts: list[list[int]]) -> Inputs:
        read, outputs, targets, start = [], list[int](), list[int](), 0
        for ids, trained in sequences:
            read.append(ids[: max(len(ids) - 1, 1)] if self._packs else ids)  # The last token predicts nothing.
            outputs += [start + place - 1 for place in trained]
            targets += [ids[place] for place in trained]
            start += len(read[-1])
        return Inputs((share if self._packs else pack)(read, outputs), indices(targets), prompts)

    def sequences(self, row: Row) -> list[Tokens]:
        """The sequences are not yet cut to `model.max_length`."""
        return self._template.sequences(self._as_read(row))

    def _prompt(self, row: Row) -> list[int]:
        """A long prompt loses its beginning, since the answer follows from its end."""
        if isinstance(row, Text | Tokens) or (answer_of(row) and not self._generates):
            return []
        asked = self._template.question(row) if isinstance(row, Chat) else self._as_read(Pair(row.prompt, None))
        assert isinstance(asked, Pair | Chat)
        return self._template.prompt(asked)[-self._longest_prompt :]

    def _as_read(self, row: Row) -> Row:
        return self._template.as_chat(row) if isinstance(row, Pair) and self._makes_chats else row
