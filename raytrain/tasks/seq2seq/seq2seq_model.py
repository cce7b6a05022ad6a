"""An encoder-decoder under its own weight names, with a loss for the real target tokens alone."""

from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from raytrain.models.packing import Packed
from raytrain.models.t5 import packed_logits
from raytrain.tasks.contract import TaskModel, largest_stack

NO_TOKEN = -100
_START_WITH_LANGUAGE = ("mbart", "plbart")


class Inputs(NamedTuple):
    source_ids: Tensor
    source_mask: Tensor
    target_ids: Tensor
    """[rows, longest], filled up with `NO_TOKEN`."""
    scored: Tensor
    """The real tokens' places in the flattened targets."""
    packed: tuple[Packed, Packed] | None
    """The sources and the targets, for a network that can do without padding."""


class Outputs(NamedTuple):
    loss: Tensor
    surprise: Tensor
    """The summed negative log-likelihood: the loss without label smoothing."""
    generated: Tensor


class Seq2SeqModel(TaskModel):
    def __init__(self, network: Any, label_smoothing: float) -> None:
        super().__init__()
        self._modules, self._buffers = network._modules, network._buffers
        # Past `__setattr__`, or their weights would be listed twice.
        vars(self).update(network=network, encoder=network.get_encoder(), classifier=network.get_output_embeddings())
        self._label_smoothing = label_smoothing

    def heads(self) -> dict[str, nn.Module]:
        """The decoder is no head: LoRA adapts it, and does not train it whole."""
        return {}

    def blocks(self) -> list[nn.Module]:
        decoder = self.network.get_decoder() if hasattr(self.network, "get_decoder") else nn.Module()  # type: ignore[operator]
        return [*self.layers(), *largest_stack(decoder)]

    def train(self, mode: bool = True) -> Self:
        self.network.training = mode  # type: ignore[union-attr]
        return super().train(mode)

    def forward(self, inputs: Inputs, *, predict: bool = False) -> Tensor | Outputs:
        network: Any = self.network
        source = {"input_ids": inputs.source_ids, "attention_mask": inputs.source_mask}
        chances = self._logits(inputs, source).float().log_softmax(-1)
        loss = surprise = functional.nll_loss(chances, inputs.target_ids.take(inputs.scored), reduction="sum")
        if self._label_smoothing:
            loss = (1 - self._label_smoothing) * surprise - self._label_smoothing / chances.shape[1] * chances.sum()
        return Outputs(loss, surprise, network.generate(**source, synced_gpus=self.sharded)) if predict else loss

    def _logits(self, inputs: Inputs, source: dict[str, Tensor]) -> Any:
        """[len(inputs.scored), vocabulary]"""
        network: Any = self.network
        decoder_ids = self._shifted(inputs.target_ids)
        if inputs.packed:
            return packed_logits(network, *inputs.packed, inputs.packed[1].grid.unpad(decoder_ids))

        def only_scored(_: nn.Module, arguments: tuple[Tensor, ...]) -> Tensor:
            return arguments[0].flatten(0, 1).index_select(0, inputs.scored)[None]

        # The vocabulary's logits are the dearest part of a small model, and padding needs none.
        with self.classifier.register_forward_pre_hook(only_scored):
            return network(**source, decoder_input_ids=decoder_ids, use_cache=False).logits[0]

    def _shifted(self, target_ids: Tensor) -> Any:
        network: Any = self.network
        if network.config.model_type in _START_WITH_LANGUAGE:
            return network.prepare_decoder_input_ids_from_labels(target_ids)
        start = torch.full_like(target_ids[:, :1], network.config.decoder_start_token_id)
        return torch.cat([start, target_ids[:, :-1].clamp(min=0)], dim=1)  # No real token looks at the padding.
