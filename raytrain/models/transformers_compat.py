"""Every use of transformers' private names, and of those that it does not export."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.activations import NewGELUActivation as NewGELUActivation
from transformers.modeling_utils import load_state_dict
from transformers.utils.hub import cached_file, cached_files

from raytrain.storage.files import read_json


def local_file(name: str | Path, file: str, revision: str | None) -> Path:
    """Finds a file of a model in its folder or in the hub's cache, and downloads it if need be."""
    return Path(str(cached_file(name, file, revision=revision)))


def optional_file(name: str | Path, file: str, revision: str | None) -> Path | None:
    """As `local_file`, but None if the model has no such file. A hub that does not answer is still an error."""
    found = cached_file(name, file, revision=revision, _raise_exceptions_for_missing_entries=False)
    return Path(found) if found else None


def stored_weights(file: Path) -> dict[str, Tensor]:
    """Reads a safetensors file, or a pickle of weights only."""
    return load_state_dict(file)


def stored_dtype(name: str | Path, revision: str | None = None) -> torch.dtype:
    """Reads the files' headers, since a config may be wrong. Mixed weights count as fp32, so that none is rounded."""
    for file in ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin"):
        try:
            path = local_file(name, file, revision)
        except OSError:
            continue
        files = sorted(set(read_json(path)["weight_map"].values())) if file.endswith(".json") else [file]
        paths = cached_files(name, files, revision=revision) or ()
        weights = (each for path in paths for each in load_state_dict(path, map_location="meta").values())
        kinds = {each.dtype for each in weights if each.is_floating_point()}
        return kinds.pop() if kinds in ({torch.float16}, {torch.bfloat16}) else torch.float32
    return torch.float32


def kept_in_fp32(network: object) -> Collection[str]:
    """Names the modules that transformers never loads in fp16."""
    return getattr(network, "_keep_in_fp32_modules", None) or ()


def is_recurrent(network: Any) -> bool:
    """Newer releases have no such mark. Their hybrids mask the padding out of their state, but for RecurrentGemma."""
    return bool(getattr(network, "_is_stateful", False) or network.config.model_type == "recurrent_gemma")


def deberta_buckets(distances: Tensor, span: int, max_position: int) -> Tensor:
    # Imported late, since most models are no DeBERTa.
    from transformers.models.deberta_v2.modeling_deberta_v2 import make_log_bucket_position

    return torch.as_tensor(make_log_bucket_position(distances, span, max_position), dtype=torch.int64)
