"""The encoder-decoder that a job names: a new one, or a stored one."""

from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForSeq2SeqLM, GenerationConfig, MarianConfig

from raytrain.errors import UserError
from raytrain.job import Job
from raytrain.models.lstm import Lstm
from raytrain.models.pretrained import read_config, refuse_own_code
from raytrain.tasks.seq2seq.vocabulary import Vocabulary

_DROPOUT = 0.1
_TOKEN_IDS = ("decoder_start_token_id", "bos_token_id", "eos_token_id", "pad_token_id", "forced_bos_token_id")


def create(job: Job, vocabulary: Vocabulary) -> Any:
    size, pad_ids = job.seq2seq, vocabulary.pad_ids
    common: dict[str, Any] = {
        "vocab_size": vocabulary.sizes["source"],
        "decoder_vocab_size": vocabulary.sizes["target"],
        "encoder_layers": size.encoder_layers,
        "decoder_layers": size.decoder_layers,
        "dropout": _DROPOUT if job.model.dropout is None else job.model.dropout,
        "decoder_start_token_id": pad_ids["target"],
        "eos_token_id": vocabulary.end_id,
    }
    if job.model.name == "lstm":
        return Lstm(model_type="lstm", width=size.width, **common)
    # Marian is the original Transformer, and can have a vocabulary for each side.
    config = MarianConfig(
        d_model=size.width,
        **{f"{part}_attention_heads": size.heads for part in ("encoder", "decoder")},  # type: ignore[arg-type]
        **{f"{part}_ffn_dim": size.feed_forward or 4 * size.width for part in ("encoder", "decoder")},  # type: ignore[arg-type]
        activation_function="relu",
        scale_embedding=True,
        init_std=size.width**-0.5 / 2,
        max_position_embeddings=job.model.max_length + 1,
        share_encoder_decoder_embeddings=False,
        # The model takes one id for both sides, and never trains that row.
        pad_token_id=pad_ids["target"] if pad_ids["source"] == pad_ids["target"] else None,
        forced_eos_token_id=None,
        **common,
    )
    network = AutoModelForSeq2SeqLM.from_config(config)
    network.generation_config.pad_token_id = pad_ids["target"]
    return network


def check_stored(job: Job, name: str) -> None:
    stored = read_config(name)
    if not job.model.trust_remote_code:
        refuse_own_code(job.model.name, stored)
    if stored.get("model_type") != "lstm" and not stored.get("is_encoder_decoder", "decoder_start_token_id" in stored):
        raise UserError(
            f"model.name: '{job.model.name}' is not an encoder-decoder; name one, such as google-t5/t5-small, "
            "or start from scratch with transformer or lstm"
        )
    if job.model.max_length > (positions := stored.get("max_position_embeddings") or job.model.max_length):
        raise UserError(f"model.max_length: {job.model.max_length} is more than the model's {positions} positions")


def load(job: Job, name: str | Path) -> Any:
    if read_config(str(name)).get("model_type") == "lstm":
        return Lstm.from_pretrained(name)
    try:
        network = AutoModelForSeq2SeqLM.from_pretrained(
            name, dtype=torch.float32, trust_remote_code=job.model.trust_remote_code
        )
    except (OSError, ValueError) as error:
        raise UserError(f"model.name: cannot load '{job.model.name}': {str(error).splitlines()[0]}") from None
    for module in network.modules():
        if hasattr(module, "layerdrop"):  # Every worker must run the same layers.
            module.layerdrop = 0.0
    return network


def set_search(network: Any, job: Job, most_tokens: int) -> None:
    """In place of the stored model's own settings, which are those of whatever it was trained for."""
    settings = job.seq2seq
    search: dict[str, Any] = {"num_beams": settings.beams, "max_length": most_tokens + 1}
    network.config.source_prefix = settings.prefix
    if isinstance(network, Lstm):
        vars(network.config).update(search, length_penalty=settings.length_penalty)
        return
    search |= {"length_penalty": settings.length_penalty} if settings.beams > 1 else {}
    token_ids = {name: getattr(network.generation_config, name, None) for name in _TOKEN_IDS}
    network.generation_config = GenerationConfig(**search, **token_ids, use_cache=True)
