"""The job's section `extraction`."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from raytrain.job.keys import AUTO, Auto, StartsAt, Trait
from raytrain.job.section import Names, Probability, Section, Share

_Instances = Annotated[int, Field(ge=1, le=19)]


class Augment(Section):
    enabled: bool | Literal["auto"] = "auto"
    """Vary the prompt in training, with the chances below. `auto`: only when starting from a GLiNER2 checkpoint."""
    shuffle_tasks: Probability = 1.0
    """Chance that the tasks in a prompt change places."""
    hide_descriptions: Probability = 0.5
    """Chance that a task's label descriptions are left out."""
    hide_examples: Probability = 0.5
    """Chance that a classification's examples are left out."""
    drop_entities: Probability = 0.0
    """Chance that the entity task is left out."""
    drop_entity_type: Probability = 0.0
    """Chance, for each entity type, that it is left out."""
    shuffle_entity_types: Probability = 0.0
    """Chance that the entity types change places."""
    rename_entity_types: Probability = 0.2
    """Chance that the types become `entity 1`, `entity 2`, ...; only if each has a description."""
    drop_structure: Probability = 0.2
    """Chance, for each structure type, that it is left out."""
    drop_field: Probability = 0.2
    """Chance, for each field of a structure, that it is left out."""
    shuffle_fields: Probability = 1.0
    """Chance that a structure's fields change places."""
    shuffle_choices: Probability = 1.0
    """Chance that a field's choices change places."""
    rename_fields: Probability = 0.2
    """Chance that the fields become `field 1`, `field 2`, ..., explained by their descriptions or names."""
    drop_relation: Probability = 0.2
    """Chance, for each relation type, that it is left out."""
    swap_head_tail: Probability = 0.2
    """Chance that a relation's two roles change places in the prompt."""
    drop_classification: Probability = 0.0
    """Chance, for each classification, that it is left out."""
    drop_labels: Probability = 0.5
    """A share of a classification's labels, drawn between 0 and this, is left out."""
    keep_true_label: Probability = 0.5
    """Chance that true labels are spared by `drop_labels`."""
    shuffle_labels: Probability = 1.0
    """Chance that a classification's labels change places."""
    rename_labels: Probability = 0.5
    """Chance that the labels become `label 1`, `label 2`, ..., explained by their descriptions or names."""


class Extraction(Section):
    architecture: Annotated[Auto[Literal["span", "boundary"] | None], StartsAt(None)] = AUTO
    """The kind of new heads. `auto`: a checkpoint's own, else `boundary` for relations and structures, else `span`.
    Setting a key that only span models read also chooses `span`."""
    counting_layer: Literal["count_lstm", "count_lstm_moe", "count_lstm_v2"] | None = None
    """gliner2's counting layer, for new heads; by default `count_lstm`. A checkpoint keeps its own."""
    max_width: Annotated[Auto[PositiveInt | None], StartsAt(None)] = AUTO
    """The longest mention, in words. `auto`: that of the data, up to 128, and at least the checkpoint's
    or 8."""
    max_mentions: Annotated[Auto[PositiveInt | None], StartsAt(None)] = AUTO
    """The most mentions that a boundary model looks for in a window. `auto`: half as many again as the data has, up to
    256, and at least the checkpoint's or 32."""
    word_splitter: Literal["auto", "whitespace", "char"] = "auto"
    """How text is split into words. `auto` is `char` if most training rows are Chinese, Japanese or Thai, or if the
    starting model used it."""
    windows: Annotated[Auto[bool], StartsAt(True)] = AUTO
    """Train on all of a text longer than `model.max_length`, in overlapping windows. `auto`: on. Scoring
    and prediction always use windows."""
    window_overlap: Annotated[Auto[NonNegativeInt], StartsAt(32)] = AUTO
    """The words that two windows share; at most half a window. `auto`: 32, or enough for the data's
    mentions, relations and structures."""
    tags: Names | None = None
    """For rows whose tags are numbers, the tag that each number stands for, as in `[O, B-person, I-person]`.
    `token_classification` reads it too."""
    unlisted: Literal["absent", "unknown"] = "absent"
    """What it means if a row does not list an entity type or field. `absent`: the text has none. `unknown`: it was
    not labelled, so it is left out of the row's prompt."""
    drop_negative_spans: Annotated[Share, Trait.SAME_CORPUS] = 0.5
    """The share of wrong spans that a span model's training loss ignores."""
    absent_types: Annotated[int, Field(ge=0)] = 8
    """The most relation types that a training row lacks to add to its prompt as negatives. The same for structures."""
    relation_instances: Annotated[Auto[_Instances], StartsAt(1), Trait.SAME_CORPUS] = AUTO
    """A span model learns to look for at least this many relations of each type in a text. `auto`: the most
    that the data has, and at least 3, for new heads and for a model that was trained so."""
    structure_instances: Annotated[Auto[_Instances], StartsAt(1), Trait.SAME_CORPUS] = AUTO
    """The same for structures, where the least is 1."""
    relation_weight: Annotated[PositiveFloat, Trait.SAME_CORPUS] = 4.0
    """How much the right span for a relation's role counts in a span model's loss. More trades precision for recall."""
    label_weight: Annotated[PositiveFloat, Trait.SAME_CORPUS] = 4.0
    """How much classification counts in the loss, relative to spans."""
    guided: Annotated[Auto[bool], StartsAt(False), Trait.SAME_CORPUS | Trait.SAME_LOSS] = AUTO
    """Give new heads a start and extra training losses from which they learn much sooner. `auto`: on when
    `model.name` is a plain encoder."""
    like_gliner2: bool = False
    """Train as gliner2 does: its sampling, targets and initial weights. The six keys above are then ignored."""
    augment: Annotated[Augment, Trait.SAME_CORPUS | Trait.SAME_LOSS] = Augment()
