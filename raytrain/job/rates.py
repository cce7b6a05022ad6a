"""The default learning rates, and the ladder ... 1e-4, 3e-4, 1e-3, 3e-3 ... on which they lie and a sweep moves.

The constants fit the tables in `benchmarks/tables/` for small models, and `benchmarks.base_rates` for short runs of
larger ones. Long runs of those follow their makers' advice.
"""

import math
from typing import NamedTuple

_BY_FAMILY = {"deberta": 0.4, "deberta-v2": 0.4, "roberta": 0.6, "xlm-roberta": 0.6, "modernbert": 2.0}
_LORA = 10
_HIGHEST_FOR_ENCODERS = 3e-3
_HIGHEST_FOR_HEADS = 0.1
GUIDED_HEAD_SHARE = 0.4
"""Guided span heads take this share of `deep_head_rate`. They start out useful, and the full rate undoes that."""
STEPS_FOR_A_FRESH_HEAD = 300
_SHORT_RUN = 300
"""With fewer steps, the warm-up is too brief for an encoder to bear the highest rates."""
_BEST_FOR_SHORT_RUNS = 3e-4


class Rates(NamedTuple):
    encoder_lr: float
    head_lr: float


class Shape(NamedTuple):
    """The family and the size of a pretrained encoder."""

    family: str = ""
    width: int = 768
    layers: int = 12

    @classmethod
    def of(cls, config: object) -> "Shape":
        """What a config of transformers does not say is taken to be as in BERT-base."""
        names = ("model_type", "hidden_size", "num_hidden_layers")
        return cls._make(getattr(config, name, None) or usual for name, usual in zip(names, cls(), strict=True))


def encoder_rate(shape: Shape, steps: int) -> float:
    """Returns 1e-3 for 2 layers of width 128, and 4e-5 for BERT-base."""
    rate: float = 1e-3 * (256 / (shape.width * shape.layers)) ** 0.9
    return rate * _BY_FAMILY.get(shape.family, 1) * (0.5 if steps < _SHORT_RUN else 1)


def hurried_encoder_rate(shape: Shape, steps: int, *, lora: bool) -> float:
    """In a short run, a large encoder needs and bears a small one's rate under a fitted head or a new tagger's.

    Under a classifier's random head, that rate does worse than `encoder_rate`.
    """
    rate = encoder_rate(shape, steps)
    return max(rate, min(10 * rate, _BEST_FOR_SHORT_RUNS)) if steps < _SHORT_RUN and not lora else rate


def boundary_encoder_rate(shape: Shape, steps: int) -> float:
    """Under new boundary heads. They are small, and leave the encoder more to learn."""
    return encoder_rate(shape, 2 * steps) * 4 / 3


def linear_head_rate(shape: Shape, steps: int) -> float:
    """A fresh output layer starts near 0 and has far to go, so the fewer its steps, the longer they must be."""
    return float(0.042 * (200 / steps) ** 0.75 * (128 / shape.width) ** (1 / 3))


def probed_head_rate(shape: Shape, steps: int, *, is_linear: bool) -> float:
    """A head that was fitted on the frozen encoder has less far to go."""
    return min(linear_head_rate(shape, steps) / 5, 3e-3) if is_linear else deep_head_rate(shape, steps)


def deep_head_rate(shape: Shape, steps: int) -> float:
    """Fresh hidden layers saturate or die at the rate that suits an output layer."""
    return float(0.3 / shape.width * (200 / max(steps, 200)) ** 0.25)


def translator_rate(family: str, width: int) -> float:
    """Returns the rate of a pretrained encoder-decoder. T5's weights are about ten times the size of others'."""
    return (0.15 if family.endswith("t5") else 0.025) / width


def decoder_rate(width: int) -> float:
    """Returns the rate of a causal language model: 1e-4 at SmolLM2-135M's width, and 1e-5 at that of a model of 7B."""
    return 0.06 / width


def scratch_rates(width: int) -> Rates:
    return settled(0.2 / width, 0.4 / width, lora=False)


def settled(encoder: float, head: float, *, lora: bool) -> Rates:
    encoder = min(encoder * _LORA, _HIGHEST_FOR_ENCODERS) if lora else encoder
    return Rates(rate_at(place_of(encoder)), rate_at(place_of(min(head, _HIGHEST_FOR_HEADS))))


def rate_at(place: int) -> float:
    return float(f"{3 if place % 2 else 1}e{place // 2}")


def place_of(rate: float) -> int:
    """Returns the place of the nearest rate on the ladder."""
    return round(2 * math.log10(rate))
