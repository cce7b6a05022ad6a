"""The job's sections `classification` and `regression`."""

from typing import Annotated, Literal

from pydantic import PositiveFloat, field_validator

from raytrain.job.keys import AUTO, Auto, StartsAt, Trait
from raytrain.job.section import Names, Section, Share, Text

CluePreset = Literal["afqmc", "cluewsc2020", "cmnli", "csl", "iflytek", "ocnli", "tnews"]


class Classification(Section):
    labels: Names | None = None
    """The labels, in the model's order; any other is an error. By default, those in the training data."""
    multi_label: Annotated[bool | Literal["auto"], Trait.INFERENCE] = "auto"
    """Whether a row may have several labels. `auto`: if any training row has an empty list, or several labels."""
    class_weights: Annotated[Literal["balanced"] | dict[Text, PositiveFloat] | None, Trait.SAME_CORPUS] = None
    """A weight for the loss of each label, 1 where none is given. `balanced` gives rare labels more weight."""
    label_smoothing: Annotated[Share, Trait.SAME_CORPUS] = 0.0
    """The share of each target that is spread over all labels, or all choices."""
    probe_first: Annotated[Auto[bool], StartsAt(True), Trait.SAME_CORPUS] = AUTO
    """For a new single-label head: read the mean of the encoder's states, and fit the head on the frozen encoder
    before training. `auto`: on."""
    temperature: Annotated[Auto[PositiveFloat], StartsAt(1.0), Trait.SCORING] = AUTO
    """A single-label export divides its logits by this. `auto`: fitted on validation, so that confidences are
    probabilities, or 1 with fewer than 50 rows there."""

    @field_validator("labels")
    @classmethod
    def _check_labels(cls, labels: list[str] | None) -> list[str] | None:
        if labels and len(set(labels)) < len(labels):
            raise ValueError("a label is listed twice")
        return labels


class Regression(Section):
    standardize: Annotated[Auto[bool], StartsAt(True), Trait.SAME_CORPUS | Trait.SAME_LOSS] = AUTO
    """Train on targets with a mean of 0 and a deviation of 1. The export and all scores keep your units, and `r2`
    picks the checkpoint in place of `pearson`. `auto`: on."""
