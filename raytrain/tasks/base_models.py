"""The classes that the built-in tasks' models derive from. Each keeps the weight names of the model that it wraps."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from raytrain.models.cuda_graphs import EncoderGraphs
from raytrain.models.encoder import adapt, encode, needs_padding
from raytrain.models.packing import Packed
from raytrain.models.torch_compat import share_members
from raytrain.tasks.contract import TaskModel


class EncoderModel(TaskModel):
    encoder: Any
    onnx: Callable[[Packed], Tensor] | None = None
    """In an ONNX export this runs in place of the encoder, and of a head that transformers gives it."""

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
        """Returns the final states, as [len(packed.outputs), hidden size]."""
        if self.onnx:
            return self.onnx(packed)
        return self._graphs(packed) if self._graphs and torch.is_grad_enabled() else encode(self.encoder, packed)


class HeadModel(EncoderModel):
    """Wraps an encoder of transformers with the head that transformers gives it."""

    original: Any

    def __init__(self, original: Any) -> None:
        super().__init__(original.base_model, original.base_model_prefix)
        for name, child in original.named_children():
            self.add_module(name, child)
        vars(self)["original"] = original  # Past `__setattr__`, or its weights would be listed twice.


class GeneratingModel(TaskModel):
    """Wraps a whole network that generates text."""

    network: Any

    def __init__(self, network: Any, encoder: nn.Module) -> None:
        super().__init__()
        share_members(self, network, "modules", "parameters", "buffers")
        vars(self).update(network=network, encoder=encoder, classifier=network.get_output_embeddings() or nn.Module())
        for module in network.modules():
            if hasattr(module, "layerdrop"):  # Every worker must run the same layers.
                module.layerdrop = 0.0

    def heads(self) -> dict[str, nn.Module]:
        """Neither a decoder nor an output layer is a head, which LoRA would train whole."""
        return {}

    def train(self, mode: bool = True) -> Self:
        self.network.training = mode
        return super().train(mode)
