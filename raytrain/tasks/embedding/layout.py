"""The files in which sentence-transformers keeps what follows the encoder: pooling, dense layers and prompts."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from safetensors.torch import save_file
from torch import Tensor

from raytrain.models.pretrained import ModelError
from raytrain.models.transformers_compat import optional_file, stored_weights
from raytrain.storage.files import read_json, write_json

MODULES, _LENGTH, _SETTINGS = "modules.json", "sentence_bert_config.json", "config_sentence_transformers.json"
_MODES = {
    "cls": "cls_token",
    "max": "max_tokens",
    "mean": "mean_tokens",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean": "weightedmean_tokens",
    "lasttoken": "lasttoken",
}
"""Before its version 6, the library stored a flag by this name for each mode."""
_VECTOR = "sentence_embedding"


@dataclass(frozen=True)
class Layout:
    files: dict[str, Any]
    """Each JSON file by its path. The export gets them as they are, but for its length and its prompts."""
    is_stored: bool
    """If false, the model is a plain encoder, and gets a normalised mean."""

    @classmethod
    def of(cls, name: str, revision: str | None, width: int) -> Self:
        def read(file: str) -> Any:
            return read_json(path) if (path := optional_file(name, file, revision)) else None

        if not (modules := read(MODULES)):
            return cls(_plain(width), is_stored=False)
        kinds = list(map(_kind, modules))
        if kinds[:2] != ["Transformer", "Pooling"] or {*kinds[2:]} - {"Dense", "Normalize"} or modules[0]["path"]:
            raise ModelError(
                f"'{name}' has the modules {', '.join(each['type'] for each in modules)}. An embedding model must be "
                "sentence-transformers' own Transformer and Pooling, followed only by Dense and Normalize"
            )
        if odd := [each["path"] for each in modules[1:] if not each["path"].replace("_", "").isalnum()]:
            raise ModelError(f"'{name}' keeps a module in '{odd[0]}', which is not a plain folder of its own")
        paths = [_LENGTH, _SETTINGS, *(f"{each['path']}/config.json" for each in modules[1:])]
        layout = cls({MODULES: modules} | {path: own for path in paths if (own := read(path))}, is_stored=True)
        for kind, path, config in layout.after_pooling:
            inputs, outputs = (config.get(f"module_{side}_name") or _VECTOR for side in ("input", "output"))
            is_usual = inputs == outputs == _VECTOR and not config.get("use_residual")
            if not is_usual or (kind == "Dense" and "in_features" not in config):
                raise ModelError(f"'{name}' has a module {path} that is not a plain layer on the sentence's vector")
        return layout

    def _config(self, module: Mapping[str, str]) -> dict[str, Any]:
        return dict(self.files.get(f"{module['path']}/config.json", {}))

    @property
    def _settings(self) -> dict[str, Any]:
        return dict(self.files.get(_SETTINGS, {}))

    @property
    def modes(self) -> list[str]:
        config = self._config(self.files[MODULES][1])
        flagged = [mode for mode, flag in _MODES.items() if config.get(f"pooling_mode_{flag}")]
        given = config.get("pooling_mode") or flagged or "mean"
        return [given] if isinstance(given, str) else list(given)

    @property
    def pools_prompt(self) -> bool:
        return bool(self._config(self.files[MODULES][1]).get("include_prompt", True))

    @property
    def after_pooling(self) -> list[tuple[str, str, dict[str, Any]]]:
        """Each module's kind, folder and config."""
        return [(_kind(each), each["path"], self._config(each)) for each in self.files[MODULES][2:]]

    @property
    def max_length(self) -> int | None:
        return self.files.get(_LENGTH, {}).get("max_seq_length") or None

    @property
    def lowers_case(self) -> bool:
        return bool(self.files.get(_LENGTH, {}).get("do_lower_case"))

    @property
    def cut_at(self) -> int | None:
        return self._settings.get("truncate_dim")

    @property
    def uses_dot_product(self) -> bool:
        """Of vectors with any length. All others are compared by their cosine."""
        is_normalised = _kind(self.files[MODULES][-1]) == "Normalize"
        return self._settings.get("similarity_fn_name") in ("dot", "dot_product") and not is_normalised

    def size(self, width: int) -> int:
        sizes = [
            width * len(self.modes),
            *(own["out_features"] for kind, _, own in self.after_pooling if kind == "Dense"),
        ]
        return int(min(sizes[-1], self.cut_at or sizes[-1]))

    def prompt(self, *names: str) -> str:
        prompts = self._settings.get("prompts") or {}
        return str(next(filter(None, map(prompts.get, (*names, self._settings.get("default_prompt_name")))), ""))

    def write(self, folder: Path, weights: Mapping[str, Mapping[str, Tensor]], length: int, **prompts: str) -> None:
        """`weights` has those of each dense layer, by its folder."""
        settings = {name: value for name, value in self._settings.items() if name != "__version__"}
        settings["prompts"] = (settings.get("prompts") or {}) | prompts
        settings["similarity_fn_name"] = "dot" if self.uses_dot_product else "cosine"
        files = self.files | {_SETTINGS: settings, _LENGTH: self.files.get(_LENGTH, {}) | {"max_seq_length": length}}
        for path, content in files.items():
            write_json(folder / path, content)
        for path, own in weights.items():
            save_file(dict(own), folder / path / "model.safetensors")


def dense_weights(name: str | Path, path: str, revision: str | None) -> dict[str, Tensor]:
    for file in ("model.safetensors", "pytorch_model.bin"):
        if found := optional_file(name, f"{path}/{file}", revision):
            return stored_weights(found)
    raise ModelError(f"'{name}' has no weights in {path}")


def _kind(module: Mapping[str, str]) -> str:
    package, _, name = module["type"].rpartition(".")
    return name if package.partition(".")[0] == "sentence_transformers" else module["type"]


def _plain(width: int) -> dict[str, Any]:
    """Under the names that every version of the library reads."""
    paths = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
    modules = [
        {"idx": place, "name": str(place), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for place, (kind, path) in enumerate(paths.items())
    ]
    pooling = {"word_embedding_dimension": width, "pooling_mode_mean_tokens": True}
    return {MODULES: modules, "1_Pooling/config.json": pooling}
