"""Writes a transformers model as an ONNX graph, with the usual names for its inputs and outputs."""

import logging
import warnings
from pathlib import Path
from typing import Any

import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass
from torch import Tensor, nn

from raytrain.errors import UserError
from raytrain.inference.onnx.int8 import Sizes, quantise
from raytrain.models.encoder import padded_inputs
from raytrain.models.packing import pack

_OUTPUTS = ("logits", "last_hidden_state", "sentence_embedding")
_OPSET = 20
"""The first with an operator for GELU."""


def write_graph(network: Any, file: Path, sizes: Sizes | None) -> list[str]:
    """With `sizes` the graph is in int8. Returns the names of its inputs."""
    config = network.base_model.config
    example = padded_inputs(config, pack([[1] * 7, [1] * 5, [1] * 4], ()))
    with torch.no_grad():
        found = network.eval()(**example)
    outputs = [name for name in _OUTPUTS if name in found]
    _drop_zero_weights(network.base_model)
    if sizes is not None:
        quantise(network.base_model, sizes)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # It lists the packages that it would also support.
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                _Outputs(network, outputs).eval(),
                kwargs={"tokens": example},
                input_names=list(example),
                output_names=outputs,
                dynamic_shapes={"tokens": {name: {0: "batch_size", 1: "sequence_length"} for name in example}},
                opset_version=_OPSET,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().splitlines()[0]
        raise UserError(f"torch cannot write a {config.model_type} model as ONNX: {cause}") from None
    assert program
    ClearMetadataAndDocStringPass()(program.model)  # Each node would carry a stack trace, with this machine's paths.
    program.save(file)
    return list(example)


def _drop_zero_weights(encoder: nn.Module) -> None:
    """The layer that hands a classifier the mean of the states is mostly zeros, which need no product."""
    for name, module in list(encoder.named_modules()):
        if isinstance(module, nn.Linear) and module.bias is not None and not module.weight.any():
            encoder.set_submodule(name, _Bias(module.bias))


class _Bias(nn.Module):
    def __init__(self, bias: Tensor) -> None:
        super().__init__()
        self.bias = bias

    def forward(self, states: Tensor) -> Tensor:
        return self.bias.expand(*states.shape[:-1], -1)


class _Outputs(nn.Module):
    def __init__(self, network: nn.Module, names: list[str]) -> None:
        super().__init__()
        self.network, self._names = network, names

    def forward(self, tokens: dict[str, Tensor]) -> tuple[Tensor, ...]:
        found = self.network(**tokens)
        return tuple(found[name] for name in self._names)
