"""The causal language model task, as the loop sees it."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import Any, TypedDict

import torch
import transformers
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig, PreTrainedConfig

from raytrain.errors import UserError
from raytrain.job.rates import Rates, Shape, decoder_rate, settled
from raytrain.models import decoder
from raytrain.models.kernels import configure_dropout
from raytrain.models.mapped import save_pretrained
from raytrain.models.pretrained import ModelError, refuse_own_code, uncut, vocabulary_digest
from raytrain.tasks.causal_lm import answer_scores, causal_lm_model
from raytrain.tasks.causal_lm.causal_lm_model import CausalLmCollator, CausalLmModel, most_new_tokens, positions_of
from raytrain.tasks.causal_lm.chat_format import Reply
from raytrain.tasks.causal_lm.legacy import LegacyParser, LegacyTemplate
from raytrain.tasks.causal_lm.messages import END_THINK
from raytrain.tasks.causal_lm.parse import RowParser
from raytrain.tasks.causal_lm.rows import Chat, Pair, Row, Text, Tokens, check_row
from raytrain.tasks.causal_lm.template import Template
from raytrain.tasks.contract import LONGER_TEXTS, Batch, Card, Collator, Task
from raytrain.tasks.fields import Record
from raytrain.tasks.lengths import check_max_length
from raytrain.tasks.long_rows import outputs_of
from raytrain.tasks.outcome import Counts, Mistake, Outcome
from raytrain.tasks.pretrained_task import PretrainedTask

_NOT_LEFT_TO_RIGHT = ("xlnet", "cpmant", "prophetnet")
"""transformers lists them as causal, but they do not simply predict each token from those before it."""
_PREVIEW_WIDTH = 180


class CausalLmLabels(TypedDict):
    forms: list[str]
    """Which of `chat`, `prompt` and `text` the model was trained on."""


class CausalLmTask(PretrainedTask[Row, CausalLmLabels]):
    auto_class = AutoModelForCausalLM
    remedies = Task.remedies | {
        causal_lm_model.CUT: f"{LONGER_TEXTS}; an answer that is cut does not teach the model to stop",
        causal_lm_model.REMOVED: LONGER_TEXTS,
        causal_lm_model.TOO_LONG_TO_GENERATE: "leave that key to the run, or take a model that reads longer texts",
    }

    @cached_property
    def config(self) -> PreTrainedConfig:
        name, stored = self.job.model.name, self.stored_config
        if not (self.job.model.trust_remote_code or stored.get("model_type") in transformers.CONFIG_MAPPING):
            refuse_own_code(name, stored)
            raise ModelError(f"transformers does not know the model type of '{name}'")
        config: PreTrainedConfig = AutoConfig.from_pretrained(self.model_name, dtype="float32", **self._load_options)
        has_own_class = self.job.model.trust_remote_code and "AutoModelForCausalLM" in stored.get("auto_map", ())
        if not (has_own_class or _is_causal(config)):
            raise ModelError(f"'{name}' is not a causal language model; name one, such as distilbert/distilgpt2")
        return config

    @property
    def _run_config(self) -> PreTrainedConfig:
        """This is a copy of `config`, which the trials of a sweep share."""
        config = copy.deepcopy(self.config)
        if (weight := self.job.causal_lm.router_loss) is not None:
            if not hasattr(text := config.get_text_config(), "router_aux_loss_coef"):
                raise UserError(f"causal_lm.router_loss: '{self.job.model.name}' has no such loss")
            text.update({"output_router_logits": weight > 0, "router_aux_loss_coef": weight})
        return config

    @cached_property
    def template(self) -> Template:
        if self.tokenizer.eos_token is None:
            raise ModelError(f"the tokenizer of '{self.job.model.name}' has no token that ends a text")
        return (Template if self.job.causal_lm.is_strict else LegacyTemplate)(self.tokenizer, self.job.causal_lm)

    @cached_property
    def _parser(self) -> RowParser:
        return (RowParser if self.job.causal_lm.is_strict else LegacyParser)(self.job)

    @property
    def pads(self) -> bool:
        return not decoder.can_pack(self._run_config)

    @property
    def positions(self) -> int | None:
        return positions_of(self.config)

    def default_rates(self, steps: int) -> Rates:
        rate = decoder_rate(Shape.of(self.config.get_text_config()).width)
        chosen = settled(rate, rate, lora=bool(self.job.train.lora.rank)).encoder_lr
        return Rates(chosen, chosen)

    def signature(self) -> list[object]:
        check_max_length(self.job.model.max_length, self.positions, "model")
        if self.job.model.max_length < 2:
            raise UserError("model.max_length: a language model needs at least 2 tokens")
        # A corpus that was prepared without these keys keeps its name.
        unused = () if self.job.causal_lm.is_strict else ("strict", "leave_out", "template_options")
        own = self.job.causal_lm.model_dump(exclude={"router_loss", *unused})
        return [super().signature(), own, self.template.text, vocabulary_digest(self.tokenizer.get_vocab())]

    def parse(self, record: Record) -> Row:
        if isinstance(row := self._parser.parse(record), Pair | Chat):
            self._parser.refuse_bad_answer(record)
        return row

    def check_row(self, row: Row, split: str) -> None:
        check_row(row, needs_answer=split != "test")
        self.template.check(row)

    def input_of(self, row: Row) -> object:
        return row.question.messages if isinstance(row, Chat) else row[0]

    def gather_labels(self, rows: Iterable[Row]) -> list[str]:
        prompt = "chat" if self.template.prompts_are_chats else "prompt"
        forms = {Text: "text", Tokens: "text", Chat: "chat", Pair: prompt}
        return sorted({forms[type(row)] for row in rows})

    def merge_labels(self, parts: Iterable[list[str]], training: CausalLmLabels | None = None) -> CausalLmLabels:
        if training:
            return training
        forms = sorted(set(chain.from_iterable(parts)))
        if self.job.causal_lm.system and "chat" not in forms:
            raise UserError("causal_lm.system: no training row is a chat; causal_lm.chat=true makes chats of prompts")
        return {"forms": forms}

    def labels_of_model(self) -> CausalLmLabels:
        return {"forms": ["text" if self.template.is_plain else "chat"]}

    def _makes_chats(self, labels: CausalLmLabels) -> bool:
        chat, forms = self.job.causal_lm.chat, labels["forms"]
        return "chat" in forms and "prompt" not in forms if chat == "auto" else chat

    def describe_task(self, labels: CausalLmLabels) -> str:
        chats = "chats in a plain template, as the model has none" if self.template.is_plain else "chats"
        prompts = "prompts" if self.template.is_plain else "prompts without the chat template (see causal_lm.chat)"
        forms = " and ".join({"chat": chats, "prompt": prompts, "text": "texts"}[form] for form in labels["forms"])
        layout = "padded" if self.pads else "packed"
        return f"causal_lm, on {forms}; rows are {layout}, and [[these tokens]] are trained"

    def preview_row(self, row: Row, labels: CausalLmLabels) -> tuple[str, str]:
        ids, answers = self.sequence_collator(labels, training=True).sequences(row)[-1]
        ids, marked, done, spell = ids[: self.job.model.max_length], "", answers[0].start, self.template.spell
        for answer in (each for each in answers if each.start < len(ids)):
            marked += f"{spell(ids[done : answer.start])}[[{spell(ids[answer.start : answer.stop])}]]"
            done = answer.stop
        return _abridged(spell(ids[: answers[0].start])), _abridged(marked)

    def identity(self, labels: CausalLmLabels) -> dict[str, str]:
        return {"template": vocabulary_digest({self.template.text: 0})[:16]} if "chat" in labels["forms"] else {}

    def collator(self, labels: CausalLmLabels, *, training: bool) -> Collator[Row]:
        return self.sequence_collator(labels, training=training)

    def sequence_collator(self, labels: CausalLmLabels, *, training: bool) -> CausalLmCollator:
        return CausalLmCollator(
            self.job, self._run_config, self.template, makes_chats=self._makes_chats(labels), training=training
        )

    @property
    def dropout(self) -> float | None:
        return self.job.model.dropout

    def wrap(self, network: Any) -> CausalLmModel:
        return CausalLmModel(network)

    def build_model(self, labels: CausalLmLabels, export: Path | None = None) -> CausalLmModel:
        network, start = self.load_pretrained(export or self.model_name, self._run_config)
        configure_dropout(network, self.dropout)
        decoder.adapt(network)
        network.generation_config = self._greedy_search(network.generation_config.eos_token_id, labels)
        model = self.wrap(network)
        model.loaded_from = start
        return model

    def _greedy_search(self, its_stops: int | list[int] | None, labels: CausalLmLabels) -> GenerationConfig:
        """Replaces the stored model's own settings, so that the export answers as it was scored."""
        stops = self.template.stop_ids(of_chats="chat" in labels["forms"] or self._makes_chats(labels))
        stops = list(dict.fromkeys([*stops, *([its_stops] if isinstance(its_stops, int) else its_stops or ())]))
        return GenerationConfig(
            max_new_tokens=most_new_tokens(self.job, self.config),
            bos_token_id=self.tokenizer.bos_token_id,
            eos_token_id=stops,
            pad_token_id=stops[0],
            do_sample=False,  # Stated, or `pipeline` would sample.
            use_cache=True,
        )

    def meta_model(self, labels: CausalLmLabels) -> CausalLmModel:
        return self.wrap(self.meta_network(self._run_config))

    def evaluate(self, model: nn.Module, batch: Batch) -> tuple[Tensor, list[Outcome]]:
        sums, *of_tokens = zip(*outputs_of(model, batch, wanted="scores"), strict=True)
        loss, (losses, best) = torch.stack(sums).sum(), (iter(torch.cat(each).tolist()) for each in of_tokens)
        rows, targets, _, expected = batch.references
        outcomes = [
            self._token_outcome(row, gold, [*islice(losses, len(gold))], [*islice(best, len(gold))])
            for row, gold in zip(rows, targets, strict=True)
        ]
        if self.job.causal_lm.generate:
            answered = zip(outcomes, rows, expected, self._replies(model, batch), strict=True)
            outcomes = [
                each if isinstance(row, Text) else _with_answer(each, answer, reply.answer)
                for each, row, answer, reply in answered
            ]
        return loss, outcomes

    def _token_outcome(self, row: Row, gold: list[int], losses: list[float], best: list[int]) -> Outcome:
        shown = row.question.messages[-1]["content"] if isinstance(row, Chat) else row[0]
        if not gold:
            return Outcome(shown, None, Counts())
        right, loss = sum(map(int.__eq__, gold, best)), sum(losses) / len(gold)
        spell = self.template.spell
        mistake = None if right == len(gold) else Mistake(loss, [spell(gold)], [spell(best)])
        scores = {"loss": loss, "token_accuracy": right / len(gold)}
        return Outcome(shown, scores, answer_scores.count_tokens(losses, right), mistake=mistake)

    def _replies(self, model: nn.Module, batch: Batch) -> list[Reply]:
        return list(map(self.template.reply, model(batch.inputs, "answers"), batch.references[2]))

    def metric_names(self, labels: CausalLmLabels) -> list[str]:
        return [*(answer_scores.OF_ANSWERS if self._scores_answers(labels) else ()), "token_accuracy"]

    def metrics(self, counts: Counts, labels: CausalLmLabels) -> dict[str, Any]:
        return answer_scores.metrics(counts, generates=self._scores_answers(labels) or counts["answers",] > 0)

    def _scores_answers(self, labels: CausalLmLabels) -> bool:
        return self.job.causal_lm.generate and labels["forms"] != ["text"]

    def export(self, weights: Mapping[str, Tensor], labels: CausalLmLabels, folder: Path) -> None:
        model = self.build_model(labels)
        model.load_weights(weights)
        save_pretrained(model.network, folder)
        tokenizer = uncut(self.tokenizer)
        if not self.template.is_plain or "chat" in labels["forms"]:
            tokenizer.chat_template = self.template.for_export()
        tokenizer.save_pretrained(folder)

    def card(self, labels: CausalLmLabels) -> Card:
        prompt = 'prompt = tokenizer(text, return_tensors="pt")'
        if self._makes_chats(labels):
            keys = self.job.causal_lm
            system = [{"role": "system", "content": keys.system}] * bool(keys.system and not keys.is_strict)
            prompt = (
                f"messages = [{''.join(f'{each!r}, ' for each in system)}{{'role': 'user', 'content': text}}]\n"
                'prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")'
            )
        code = f"""
from transformers import AutoModelForCausalLM, AutoTokenizer

model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
{prompt}
generated = model.generate(input_ids=prompt.input_ids, attention_mask=prompt.attention_mask)
prediction = tokenizer.decode(generated[0, prompt.input_ids.shape[1] :], skip_special_tokens=True)
"""
        if self._makes_chats(labels) and self.job.causal_lm.is_strict and END_THINK in self.template.text:
            code += f"prediction = prediction.split({END_THINK!r}, 1)[-1].lstrip()  # What comes before is reasoning.\n"
        return Card("transformers", "text-generation", code)

    def record_of(self, text: str) -> Record:
        source = self.job.data.fields.source
        return super().record_of(text) if source == "source" else {source: text}

    def parse_input(self, record: Record, labels: CausalLmLabels) -> Row:
        check_row(row := self._parser.parse(record), needs_answer=False)
        assert not isinstance(row, Tokens), "only training has windows"
        return row.question.unanswered if isinstance(row, Chat) else Pair(row[0], None)  # A text is continued.

    def predict(self, model: nn.Module, batch: Batch, rows: Sequence[Row]) -> list[dict[str, Any]]:
        replies = self._replies(model, batch)
        return [
            {"prediction": answer} | ({"reasoning": reasoning} if reasoning else {}) for reasoning, answer in replies
        ]


def _is_causal(config: PreTrainedConfig) -> bool:
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or config.model_type in _NOT_LEFT_TO_RIGHT:
        return False
    if getattr(config, "is_encoder_decoder", False) or not getattr(config, "causal", True):
        return False
    # BERT and its kin are causal only as decoders.
    return type(config) not in transformers.MODEL_FOR_MASKED_LM_MAPPING or bool(getattr(config, "is_decoder", True))


def _with_answer(outcome: Outcome, answer: str | None, generated: str) -> Outcome:
    if answer is None:
        return outcome._replace(prediction=generated, mistake=None)
    scores = answer_scores.compare(answer, generated)
    mistake = None if scores["exact_match"] else Mistake(1 - scores["rougeL"], [answer], [generated])
    return Outcome(outcome.input, generated, outcome.counts + answer_scores.count_answer(scores), mistake=mistake)


def _abridged(text: str) -> str:
    """Both ends are kept, since there the template shows."""
    half = _PREVIEW_WIDTH // 2
    return text if len(text) <= _PREVIEW_WIDTH else f"{text[:half]} ... {text[-half:]}"
