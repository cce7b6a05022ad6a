"""Reading what a starting model says of itself, without running any code that comes with it."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import orjson
from transformers import AutoConfig, PreTrainedConfig

from raytrain.errors import UserError


def read_config(name: str, subfolder: str = "") -> dict[str, Any]:
    if name.startswith((".", "/", "~")) and not Path(name).exists():
        raise UserError(f"model.name: there is no folder {name}")
    try:
        stored, _ = PreTrainedConfig.get_config_dict(name, subfolder=subfolder)
    except OSError as error:
        raise UserError(f"model.name: cannot load '{name}': {str(error).splitlines()[0]}") from None
    if not stored:
        raise UserError(f"model.name: '{name}' has no {Path(subfolder, 'config.json')}")
    return stored


def refuse_own_code(name: str, stored: dict[str, Any]) -> None:
    if "auto_map" in stored:
        raise UserError(f"model.name: '{name}' brings code of its own, which runs only with model.trust_remote_code")


def encoder_config(name: str, stored: dict[str, Any]) -> Any:
    refuse_own_code(name, stored)  # gliner2 would run it without asking.
    if stored.get("model_type") == "extractor":
        raise UserError(f"model.name: '{name}' is a GLiNER2 model; this task needs a plain encoder")
    try:
        config = AutoConfig.for_model(**stored | {"dtype": "float32"})
    except (TypeError, ValueError):
        raise UserError(f"model.name: transformers does not know the model type of '{name}'") from None
    if getattr(config, "is_encoder_decoder", False):
        raise UserError(f"model.name: '{name}' is an encoder-decoder; this task needs an encoder")
    return config


def vocabulary_digest(vocabulary: Mapping[str, int]) -> str:
    return hashlib.sha256(orjson.dumps(vocabulary, option=orjson.OPT_SORT_KEYS)).hexdigest()
