"""One way to call any Hugging Face encoder: packed tokens in, the wanted tokens' states out."""

from typing import Any

from torch import Tensor, nn

from raytrain.errors import UserError
from raytrain.models.deberta import DebertaLayer, distances, is_deberta_v3
from raytrain.models.layers import BertLayer, DistilBertLayer, ModernBertLayer, PackedLayer
from raytrain.models.packing import Packed

# Where each family keeps its layers, and what runs them without padding.
_PACKED_FAMILIES: dict[str, tuple[str, type[PackedLayer]]] = {
    "bert": ("encoder.layer", BertLayer),
    "roberta": ("encoder.layer", BertLayer),
    "xlm-roberta": ("encoder.layer", BertLayer),
    "camembert": ("encoder.layer", BertLayer),
    "ernie": ("encoder.layer", BertLayer),
    "deberta-v2": ("encoder.layer", DebertaLayer),
    "distilbert": ("transformer.layer", DistilBertLayer),
    "modernbert": ("layers", ModernBertLayer),
}
_POSITIONS_FOLLOW_PADDING_ID = {"roberta", "xlm-roberta", "camembert", "mpnet"}


def needs_padding(config: Any) -> bool:
    if getattr(config, "auto_map", None):  # Its own code, whatever family it names.
        return True
    if config.model_type == "deberta-v2":
        return not is_deberta_v3(config)
    return config.model_type not in _PACKED_FAMILIES or bool(getattr(config, "is_decoder", False))


def check_max_length(config: Any, max_length: int) -> None:
    positions = getattr(config, "max_position_embeddings", None)
    relative = not getattr(config, "position_biased_input", True)  # DeBERTa-v3 takes any length.
    if positions and not relative and max_length > (limit := positions - _first_position(config)):
        raise UserError(f"model.max_length: {max_length} is more than the encoder's {limit} positions")


def _first_position(config: Any) -> int:
    return int(config.pad_token_id) + 1 if config.model_type in _POSITIONS_FOLLOW_PADDING_ID else 0


def adapt(encoder: Any) -> None:
    """Ready `encoder` for `encode`. Its own forward pass may no longer work; its weights are as before."""
    if isinstance(getattr(encoder, "pooler", None), nn.Module):
        encoder.pooler.requires_grad_(False)  # Never run, so DDP must not wait for its gradient.
    if not needs_padding(encoder.config):
        path, packed_layer = _PACKED_FAMILIES[encoder.config.model_type]
        layers = encoder.get_submodule(path)
        for index, layer in enumerate(layers):
            layers[index] = packed_layer(layer, encoder.config)


def padded_inputs(config: Any, packed: Packed) -> dict[str, Tensor]:
    grid = packed.grid
    token_ids = grid.pad(packed.token_ids).masked_fill(~grid.filled, config.pad_token_id or 0)
    types = {"token_type_ids": grid.pad(packed.token_types)} if _has_token_types(config) else {}
    return {"input_ids": token_ids, "attention_mask": grid.filled.long(), **types}


def _has_token_types(config: Any) -> bool:
    return bool(getattr(config, "type_vocab_size", 0) > 1)


def encode(encoder: Any, packed: Packed) -> Any:
    """[len(packed.outputs), hidden size]"""
    config = encoder.config
    if needs_padding(config):
        padded: Tensor = encoder(**padded_inputs(config, packed)).last_hidden_state
        return padded.flatten(0, 1).index_select(0, packed.grid.cells.index_select(0, packed.outputs))

    layers = encoder.get_submodule(_PACKED_FAMILIES[config.model_type][0])
    token_ids, positions = packed.token_ids[None], packed.positions[None] + _first_position(config)
    if config.model_type == "modernbert":
        states: Tensor = encoder.embeddings(input_ids=token_ids)[0]
        angles = {
            kind: [table[0, :, None] for table in encoder.rotary_emb(states, positions, kind)]
            for kind in sorted(set(config.layer_types))
        }
        for layer in layers:
            states = layer(states, packed, layer is layers[-1], *angles[layer.attention_type])
        return encoder.final_norm(states)

    types = {"token_type_ids": packed.token_types[None]} if _has_token_types(config) else {}
    states = encoder.embeddings(input_ids=token_ids, position_ids=positions, **types)[0]
    context = distances(encoder.encoder, packed.grid.items.shape[1]) if config.model_type == "deberta-v2" else ()
    for layer in layers:
        states = layer(states, packed, layer is layers[-1], *context)
    return states
