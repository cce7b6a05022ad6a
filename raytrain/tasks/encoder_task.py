"""A task that puts one of transformers' heads on an encoder: its rates, building the model, and its export."""

import copy
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from transformers import MODEL_FOR_MASKED_LM_MAPPING, AutoConfig, PreTrainedConfig

from raytrain.job import rates
from raytrain.models.encoder import encoder_positions, needs_padding
from raytrain.models.kernels import configure_dropout, use_fast_linear
from raytrain.models.loading import carry_rows, match_labels, output_layer, with_labels
from raytrain.models.mapped import save_pretrained
from raytrain.models.pretrained import encoder_config, uncut
from raytrain.results import Start
from raytrain.tasks.base_models import EncoderModel
from raytrain.tasks.contract import LabelsT, RowT
from raytrain.tasks.graph_task import GraphTask
from raytrain.tasks.lengths import check_max_length
from raytrain.tasks.pretrained_task import PretrainedTask

_USUAL_DEVIATION = 0.02
HeadSettings = dict[str, Any]
"""These are the values that a head needs in the model's config."""


def head_for(names: Sequence[str], **settings: str) -> HeadSettings:
    ids = {name: place for place, name in enumerate(names)}
    return {"id2label": dict(enumerate(names)), "label2id": ids, **settings}


class EncoderTask(PretrainedTask[RowT, LabelsT], GraphTask[RowT, LabelsT]):
    @abstractmethod
    def head_config(self, labels: LabelsT) -> PreTrainedConfig: ...

    @abstractmethod
    def wrap(self, original: Any, labels: LabelsT, *, is_export: bool) -> EncoderModel: ...

    def export_config(self, labels: LabelsT) -> PreTrainedConfig:
        return self.head_config(labels)

    def carry_head(self, original: nn.Module, start: Start, labels: LabelsT) -> Start:
        """Takes over from the stored head what loading by name and shape could not."""
        return start

    @cached_property
    def config(self) -> PreTrainedConfig:
        if self.job.model.trust_remote_code:
            own: PreTrainedConfig = AutoConfig.from_pretrained(self.model_name, **self._load_options)
            return own
        return encoder_config(self.job.model.name, self.stored_config)

    def config_with(self, settings: HeadSettings) -> PreTrainedConfig:
        config = copy.deepcopy(self.config)
        config.update(settings)
        return config

    def classifier_config(self, settings: HeadSettings) -> PreTrainedConfig:
        config = self.config_with(settings)
        if getattr(text := config.get_text_config(), "pad_token_id", None) is None:
            # A decoder's head reads the last token that is not padding.
            ids = self.tokenizer.pad_token_id, self.tokenizer.eos_token_id, self.tokenizer.unk_token_id, 0
            text.pad_token_id = next(each for each in ids if each is not None)
        config.pad_token_id = text.pad_token_id
        return config

    @property
    def stored_labels(self) -> list[str]:
        return [name for _, name in sorted((self.config.id2label or {}).items())]

    @property
    def positions(self) -> int | None:
        return encoder_positions(self.config)

    @property
    def pads(self) -> bool:
        return needs_padding(self.config)

    def signature(self) -> Any:
        check_max_length(self.job.model.max_length, self.positions, "encoder")
        return super().signature()

    def default_rates(self, steps: int) -> rates.Rates:
        shape = rates.Shape.of(self.config)
        head = rates.linear_head_rate if self.has_linear_head and not self.has_trained_head else rates.deep_head_rate
        return rates.settled(rates.encoder_rate(shape, steps), head(shape, steps), lora=bool(self.job.train.lora.rank))

    def least_steps(self) -> int:
        return rates.STEPS_FOR_A_FRESH_HEAD * (not self.has_trained_head)

    @property
    def has_trained_head(self) -> bool:
        kind = self.auto_class.__name__.removeprefix("AutoModel")
        return any(name.endswith(kind) for name in self.config.architectures or ())

    @property
    def has_linear_head(self) -> bool:
        return self.config.model_type in ("bert", "albert")  # The others put a hidden layer before it.

    def build_model(self, labels: LabelsT, export: Path | None = None) -> EncoderModel:
        config = self.export_config(labels) if export else self.head_config(labels)
        original, start = self.load_pretrained(export or self.model_name, config)
        if not export:
            start = self.carry_head(original, start, labels)
        configure_dropout(original, self.job.model.dropout)
        use_fast_linear(original)
        model = self.wrap(original, labels, is_export=bool(export))
        model.loaded_from = start
        return model

    def graph_network(self, labels: LabelsT) -> Any:
        return self.load_pretrained(self.model_name, self.export_config(labels))[0]

    def model_around_graph(self, labels: LabelsT) -> EncoderModel:
        return self.wrap(self.meta_network(self.export_config(labels)), labels, is_export=True)

    def carry_labels(self, model: nn.Module, start: Start, new: Sequence[str], *, in_order: bool = False) -> Start:
        """Gives each of the `new` labels the row of the stored head that has its name."""
        old, layer = self.stored_labels, output_layer(model)
        if not layer or (layer[0] in start["fresh"] and layer[0] not in start["unused"]):  # It has no head.
            return start
        places = match_labels(old, new, in_given_order=in_order)
        rows = [places.get(name) for name in new]
        if rows != list(range(len(old))):
            stored, start = self.load_pretrained(self.model_name, copy.deepcopy(self.config))
            if not (head := output_layer(stored)) or head[0] in start["fresh"]:  # Its rows stand for no labels.
                return start
            carry_rows(head[1], layer[1], rows, getattr(self.config, "initializer_range", _USUAL_DEVIATION))
        elif layer[0] in start["fresh"]:
            return start
        return with_labels(start, old, new, places)

    def export(self, weights: Mapping[str, Tensor], labels: LabelsT, folder: Path) -> None:
        model = self.meta_network(config := self.export_config(labels))
        model.load_state_dict(weights, assign=True)
        save_pretrained(model, folder)
        # A pipeline then cuts texts as training did.
        tokenizer = uncut(self.load_tokenizer(self.model_name, model_max_length=self.job.model.max_length))
        if getattr(config, "pad_token_id", None) is not None and type(config) not in MODEL_FOR_MASKED_LM_MAPPING:
            tokenizer.pad_token_id = config.pad_token_id  # A decoder's head finds the end of a text by it.
        tokenizer.save_pretrained(folder)
