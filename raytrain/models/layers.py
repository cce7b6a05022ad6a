"""Transformer layers over packed tokens.

Each takes over the submodules of a Hugging Face layer under their own names, so its weights load and
save as before. With `last`, a layer finishes only the tokens in `packed.outputs`.
"""

from typing import Any

import torch
from torch import Tensor, nn

from raytrain.models.attention import attend
from raytrain.models.packing import Packed


class Adopting(nn.Module):
    """A module with the children and parameters of another, and a forward pass of its own."""

    def __init__(self, original: nn.Module) -> None:
        super().__init__()
        for name, member in (*original.named_children(), *original.named_parameters(recurse=False)):
            setattr(self, name, member)

    def __getattr__(self, name: str) -> Any:
        """Only tells the type checker that the adopted members exist."""
        return super().__getattr__(name)


class PackedLayer(Adopting):
    def __init__(self, original: nn.Module, config: Any) -> None:
        super().__init__(original)
        self.heads: int = config.num_attention_heads

    def _attend(self, projected: list[Tensor], packed: Packed, dropout: nn.Dropout) -> Tensor:
        query, key, value = (states.unflatten(-1, (self.heads, -1)) for states in projected)
        return attend(query, key, value, packed, dropout.p if self.training else 0.0).flatten(1)


def _wanted(states: Tensor, packed: Packed, last: bool) -> Tensor:
    return states.index_select(0, packed.outputs) if last else states


class BertLayer(PackedLayer):
    def forward(self, states: Tensor, packed: Packed, last: bool, *context: Any) -> Any:
        mixed = self._mix(states, packed, *context)
        states = self.attention.output(_wanted(mixed, packed, last), _wanted(states, packed, last))
        return self.output(self.intermediate(states), states)

    def _mix(self, states: Tensor, packed: Packed, *context: Any) -> Tensor:
        inner = self.attention.self
        return self._attend([inner.query(states), inner.key(states), inner.value(states)], packed, inner.dropout)


class DistilBertLayer(PackedLayer):
    def forward(self, states: Tensor, packed: Packed, last: bool) -> Any:
        inner = self.attention
        mixed = self._attend([inner.q_lin(states), inner.k_lin(states), inner.v_lin(states)], packed, inner.dropout)
        states = self.sa_layer_norm(inner.out_lin(_wanted(mixed, packed, last)) + _wanted(states, packed, last))
        return self.output_layer_norm(self.ffn(states) + states)


class ModernBertLayer(PackedLayer):
    def __init__(self, original: Any, config: Any) -> None:
        super().__init__(original, config)
        self.attention_type: str = original.attention_type
        self.reach: int | None = config.sliding_window if self.attention_type == "sliding_attention" else None

    def forward(self, states: Tensor, packed: Packed, last: bool, cos: Tensor, sin: Tensor) -> Any:
        query, key, value = self.attn.Wqkv(self.attn_norm(states)).unflatten(-1, (3, self.heads, -1)).unbind(1)
        rate = self.attn.attention_dropout if self.training else 0.0
        mixed = attend(_rotate(query, cos, sin), _rotate(key, cos, sin), value, packed, rate, self.reach)
        update = self.attn.out_drop(self.attn.Wo(_wanted(mixed.flatten(1), packed, last)))
        states = _wanted(states, packed, last) + update
        return states + self.mlp(self.mlp_norm(states))


def _rotate(states: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = states.float().chunk(2, dim=-1)
    return (states.float() * cos + torch.cat([-second, first], dim=-1) * sin).to(states.dtype)
