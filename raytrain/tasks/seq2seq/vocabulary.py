"""Between text and token ids, on the source side and the target side."""

import json
import math
import tempfile
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property, lru_cache
from pathlib import Path
from random import Random
from typing import Any, Literal

import sentencepiece
from transformers import AutoTokenizer, MarianTokenizer

from raytrain.errors import UserError

Side = Literal["source", "target"]

TARGET_FOLDER = "target_tokenizer"
PAD, END, UNKNOWN = "<pad>", "</s>", "<unk>"
_SEGMENTATIONS = 64
_CACHED_WORDS = 2**15


class Vocabulary(ABC):
    sizes: dict[Side, int]
    pad_ids: dict[Side, int]
    end_id: int
    unknown_id: int | None
    """Both of the target side."""
    has_two_sides = False

    @abstractmethod
    def encode(self, text: str, side: Side, limit: int | None = None, random: Random | None = None) -> list[int]:
        """With its end token, which a cut to `limit` keeps. With `random`, the segmentation may be sampled."""

    @abstractmethod
    def decode(self, token_ids: list[int]) -> str: ...

    @abstractmethod
    def save(self, folder: Path) -> None:
        """For `AutoTokenizer`."""


class Tokenizers(Vocabulary):
    """A Hugging Face tokenizer for each side, or one for both."""

    def __init__(self, source: Any, target: Any) -> None:
        self._sides = {"source": source, "target": target}
        self.has_two_sides = source is not target
        self.sizes = {"source": len(source), "target": len(target)}
        self.pad_ids = {"source": source.pad_token_id, "target": target.pad_token_id}
        self.end_id, self.unknown_id = target.eos_token_id, target.unk_token_id

    @classmethod
    def load(cls, name: str, **options: Any) -> "Tokenizers":
        source, own = AutoTokenizer.from_pretrained(name, **options), Path(name, TARGET_FOLDER)
        return cls(source, AutoTokenizer.from_pretrained(own, **options) if own.is_dir() else source)

    def tokens(self) -> list[dict[str, int]]:
        return [tokenizer.get_vocab() for tokenizer in self._sides.values()]

    def encode(self, text: str, side: Side, limit: int | None = None, random: Random | None = None) -> list[int]:
        given = {"text" if side == "source" else "text_target": text}
        return list(self._sides[side](**given, truncation=bool(limit), max_length=limit, verbose=False)["input_ids"])

    def decode(self, token_ids: list[int]) -> str:
        return str(self._sides["target"].decode(token_ids, skip_special_tokens=True)).strip()

    def save(self, folder: Path) -> None:
        self._sides["source"].save_pretrained(folder)
        if self.has_two_sides:
            self._sides["target"].save_pretrained(folder / TARGET_FOLDER)


class Pieces(Vocabulary):
    """One SentencePiece model for both sides."""

    def __init__(self, model: bytes, alpha: float | None) -> None:
        self._model = model
        self._alpha = alpha
        self._processor: Any = sentencepiece.SentencePieceProcessor(model_proto=model)
        if alpha:
            try:
                self._processor.nbest_encode_as_ids("a", 2)
            except (RuntimeError, ValueError):
                raise UserError("seq2seq.tokenizer.alpha: only a unigram SentencePiece model can be sampled") from None
        self._ids = {self._processor.id_to_piece(index): index for index in range(len(self._processor))}
        for token in (PAD, END):
            self._ids.setdefault(token, len(self._ids))
        self.sizes = {"source": len(self._ids), "target": len(self._ids)}
        self.pad_ids = {"source": self._ids[PAD], "target": self._ids[PAD]}
        self.end_id, self.unknown_id = self._ids[END], self._processor.unk_id()

    def encode(self, text: str, side: Side, limit: int | None = None, random: Random | None = None) -> list[int]:
        if random and self._alpha:
            # SentencePiece's own sampling differs from process to process, whatever its seed.
            token_ids = [each for word in text.split() for each in random.choices(*self._segmentations(word))[0]]
        else:
            token_ids = self._processor.encode(text)
        return [*token_ids[: limit and limit - 1], self.end_id]

    @cached_property
    def _segmentations(self) -> Callable[[str], tuple[list[list[int]], list[float]]]:
        """A word's likeliest segmentations, and their weights."""

        @lru_cache(_CACHED_WORDS)
        def of(word: str) -> tuple[list[list[int]], list[float]]:
            options = self._processor.nbest_encode_as_ids(word, _SEGMENTATIONS) or [[]]
            scores = [sum(map(self._processor.get_score, option)) for option in options]
            return options, [math.exp((self._alpha or 0) * (score - max(scores))) for score in scores]

        return of

    def __reduce__(self) -> tuple[Any, ...]:
        return Pieces, (self._model, self._alpha)

    def decode(self, token_ids: list[int]) -> str:
        special = self.pad_ids["target"], self.end_id, self.unknown_id
        return str(self._processor.decode([each for each in token_ids if each not in special])).strip()

    def save(self, folder: Path) -> None:
        with tempfile.TemporaryDirectory(prefix="raytrain-") as scratch, warnings.catch_warnings(action="ignore"):
            model, ids = Path(scratch, "pieces.spm"), Path(scratch, "vocab.json")
            model.write_bytes(self._model)
            ids.write_text(json.dumps(self._ids))
            unknown = self._processor.id_to_piece(self.unknown_id)
            MarianTokenizer(str(model), str(model), str(ids), unk_token=unknown).save_pretrained(folder)
