"""A task's model whose encoder reads packed tokens."""

from typing import Any

import torch

from raytrain.models.cuda_graphs import EncoderGraphs
from raytrain.models.encoder import adapt, encode, needs_padding
from raytrain.models.packing import Packed
from raytrain.tasks.contract import TaskModel


class EncoderModel(TaskModel):
    encoder: Any

    def __init__(self, encoder: Any, name: str = "encoder") -> None:
        """The encoder's weights are listed under `name`."""
        super().__init__()
        adapt(encoder)
        self.add_module(name, encoder)
        vars(self)["encoder"] = encoder
        self._graphs: EncoderGraphs | None = None

    def use_cuda_graphs(self) -> None:
        if not needs_padding(self.encoder.config):  # Hugging Face's own pass reads its mask on the host.
            self._graphs = EncoderGraphs(self.encoder)

    def encode(self, packed: Packed) -> Any:
        """[len(packed.outputs), hidden size]"""
        return self._graphs(packed) if self._graphs and torch.is_grad_enabled() else encode(self.encoder, packed)
