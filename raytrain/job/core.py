"""The typed job, and the keys that all tasks share. Each has its default, its help text and its `Trait`s."""
# ruff: noqa: RUF012 - pydantic copies each default.

import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from operator import attrgetter
from types import ModuleType
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self, cast

from pydantic import (
    BeforeValidator,
    Field,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from raytrain.errors import UserError, did_you_mean
from raytrain.job import keys, yaml_file
from raytrain.job.credentials import refuse_credentials
from raytrain.job.keys import AUTO, Auto, StartsAt, Trait, Values
from raytrain.job.section import Factor, Names, NonNegative, Probability, Section, Share, Text, as_text
from raytrain.storage.paths import locate
from raytrain.tasks.causal_lm.keys import CausalLm
from raytrain.tasks.embedding.keys import Embedding
from raytrain.tasks.extraction.keys import Extraction
from raytrain.tasks.preference.keys import Preference
from raytrain.tasks.retrieval.keys import Mining
from raytrain.tasks.seq2seq.keys import FROM_SCRATCH as FROM_SCRATCH
from raytrain.tasks.seq2seq.keys import CodePreset, Seq2Seq
from raytrain.tasks.sequence.keys import Classification, CluePreset, Regression
from raytrain.tasks.tagging.keys import TokenClassification

if TYPE_CHECKING:
    from raytrain.tasks.spec import TaskSpec

DEFAULT_MODEL = "fastino/gliner2.5-base-v1"
_Validation = Names | Annotated[dict[Text, Names], Field(min_length=1)] | Annotated[float, Field(strict=True)]
_Format = Literal["jsonl", "json", "csv", "tsv", "conll", "parquet", "xlsx", "text"]
_Marks = Annotated[
    list[Annotated[str, BeforeValidator(as_text, json_schema_input_type=str | float)]],
    BeforeValidator(lambda value: value if isinstance(value, list) else [value], list[str | float] | str | float),
]
_OF_FILES = Trait.READING | Trait.INFERENCE
_OF_ROWS = _OF_FILES | Trait.EXPORTED
_Range = Annotated[list[float], Field(min_length=2, max_length=2)]


class WarmStart(Section):
    path: Annotated[Text | None, Trait.FILE] = None
    """A `.safetensors` file or a weights-only `.pth` from another program, to start the encoder from."""
    prefix: str = "auto"
    """The prefix of the encoder's keys in that file. `auto` tries `encoder_q.`, `encoder_k.`, `encoder.` and none."""
    projection: bool = False
    """Load its projection or pooling layer too."""


class Model(Section):
    name: Annotated[Text, StartsAt(DEFAULT_MODEL), Trait.EXPORTED] = AUTO
    """The model to start from: a hub id, or the folder or URI of a model, a run, a sweep or a checkpoint. A plain
    encoder gets new heads. For seq2seq, also `transformer` or `lstm`. `auto`: `fastino/gliner2.5-base-v1`, which is
    for extraction. `tune` also takes a list, and for `auto` [a list of its own](sweeps.md#several-models)."""
    revision: Annotated[Text | None, StartsAt(None), Trait.INFERENCE] = AUTO
    """The branch, tag or commit of a hub model. `auto`: the latest commit when the run begins."""
    max_length: Annotated[Auto[PositiveInt], StartsAt(512), Trait.EXPORTED | Trait.INFERENCE] = AUTO
    """The most tokens that the model reads at once, including extraction's prompt. `auto`: 512, or as
    much more as the rows need, up to the model's limit."""
    dropout: Annotated[Share | None, Trait.SAME_CORPUS | Trait.SAME_LOSS] = None
    """Sets every dropout rate, also in the heads. By default, the model's own."""
    threshold: Annotated[
        Auto[Annotated[float, Field(gt=0, lt=1)]],
        StartsAt(0.5),
        Trait.SAME_CORPUS | Trait.SAME_LOSS | Trait.EXPORTED | Trait.INFERENCE,
    ] = AUTO
    """The confidence needed to predict a span or a label. `auto`: fitted on validation and saved with the model, or
    0.5 with fewer than 50 rows there. A single-label model has none unless you set one."""
    unsure: Annotated[
        Auto[bool], StartsAt(False), Trait.SAME_CORPUS | Trait.SAME_LOSS | Trait.EXPORTED | Trait.INFERENCE
    ] = AUTO
    """Whether a single-label model answers `unsure` below `threshold`. `auto`: if you set that key."""
    trust_remote_code: Annotated[bool, Trait.INFERENCE] = False
    """Allow a hub model to run its own code. Not for extraction, as gliner2 could not load the export."""
    warm_start: WarmStart = WarmStart()


_Field = Annotated[Text | None, Field(exclude_if=lambda name: name is None)]
"""Unless it is set, it is left out of dumps, by which stored runs find their prepared data."""


class Fields(Section):
    text: Text | Annotated[list[Text], Field(min_length=1)] = "text"
    """The field with the text, or a list of fields to join. Any field may be nested, as in `translation.en`."""
    text_pair: Text = "text_pair"
    """The field with a second text, in the rows that have one."""
    label: Text = "label"
    """The field with the answer."""
    context: Text = "context"
    """The field with the passage, for multiple choice."""
    question: Text = "question"
    """The field with the question, for multiple choice."""
    choices: Text = "choices"
    """The field with the list of choices."""
    source: Text = "source"
    """The field with the input, for seq2seq. For causal_lm and preference, the prompt, if its field is not `prompt`."""
    target: Text = "target"
    """The field with the output, for seq2seq. For causal_lm, the completion of `source`."""
    query: _Field = None
    """The field with the query, for embedding and reranking. By default, one of [the usual names](search.md#rows)."""
    positive: _Field = None
    """The field with the passage that answers the query, or a list of them."""
    negative: _Field = None
    """The field with a passage that does not, or a list of them."""
    document: _Field = None
    """The field with the passage that `label` is about, or a list of them."""
    chosen: _Field = None
    """The field with the better answer, for preference. By default, `chosen` or a name like it."""
    rejected: _Field = None
    """The field with the worse answer."""


class Data(Section):
    train: Annotated[Names, Trait.DATA]
    """The training data: a file, a glob or a folder, as a path or a URI, or a list of them."""
    weights: Annotated[list[PositiveFloat] | None, Trait.READING] = None
    """How often to draw from each entry of `train`, as in `[3, 1]`. By default, each row is used once an epoch."""
    validation: Annotated[_Validation | None, Trait.DATA | Trait.SCORING] = None
    """Files, named sets of files, or a share of `train` such as 0.1. The first set picks the best checkpoint."""
    test: Annotated[Names | Annotated[float, Field(strict=True)] | None, Trait.DATA | Trait.SCORING] = None
    """Files, or a share of `train` such as 0.1. They are scored once, with the final model."""
    corpus: Annotated[Names | None, Trait.DATA | Trait.SCORING | Trait.INFERENCE] = None
    """For embedding and reranking: files with a passage in each row's `text`. Queries are searched for among these
    and their split's own passages."""
    folds: Annotated[Annotated[int, Field(ge=2, le=100)] | None, Trait.READING | Trait.SCORING] = None
    """Cross-validate: deal `train` into this many folds, and score each with a model trained on the others. The
    exported model is trained on all."""
    fold: Annotated[PositiveInt | None, Trait.READING | Trait.SCORING] = None
    """Train only one of those models, with this fold as its validation set."""
    group_by: Annotated[Text | None, Trait.READING | Trait.SCORING] = None
    """When a share of `train` is held out, rows with the same value in this field stay in the same split."""
    stratify: Annotated[bool, Trait.READING | Trait.SCORING] = True
    """For classification, hold out the same share of each label's rows."""
    limit: Annotated[PositiveInt | None, Trait.READING] = None
    """Use only this many training rows, from the start of the data."""
    on_error: Annotated[Literal["fail", "skip"], Trait.READING | Trait.INFERENCE] = "fail"
    """`fail` stops before training at a bad row; `skip` lists it in `rejected.jsonl` and goes on."""
    max_rejected: Annotated[Probability, Trait.NEUTRAL | Trait.READING | Trait.INFERENCE] = 0.25
    """Even with `skip`, a split with more than this share of bad rows stops the job."""
    preset: Annotated[CluePreset | CodePreset | None, Trait.EXPORTED | Trait.INFERENCE] = None
    """Reads a CLUE set for classification, or CodeSearchNet rows for seq2seq, as they are published."""
    fields: Annotated[Fields, Trait.READING | Trait.EXPORTED | Trait.INFERENCE] = Fields()
    parallel: Annotated[
        Annotated[list[Text], Field(min_length=2, max_length=2)] | None, Trait.READING | Trait.INFERENCE
    ] = None
    """The endings of two text files with a source and a target on each line, as in `[.en, .de]`. Name the first."""
    format: Annotated[_Format | None, _OF_FILES] = None
    """The files' format. By default, it is detected from each file's extension, or else its content."""
    encoding: Annotated[Text | None, _OF_FILES] = None
    """The encoding of text files that are not UTF-8 or UTF-16, such as `cp1252` or `shift_jis`."""
    columns: Annotated[Names | None, _OF_FILES] = None
    """The names of the columns of a table that has no header."""
    quotes: Annotated[bool | None, _OF_FILES] = None
    """`true` if quotes enclose cells, `false` if they are plain characters. By default `true`, or detected for TSV."""
    sheet: Annotated[Text | None, _OF_FILES] = None
    """The sheet of an `.xlsx` workbook to read. It is needed only if several sheets have the job's fields."""
    decimal: Annotated[Literal[".", ","] | None, _OF_FILES] = None
    """The decimal mark of targets and scores. It is needed only if they read two ways, as `1,530` does."""
    conll_columns: Annotated[Annotated[list[PositiveInt], Field(min_length=2)] | None, _OF_FILES] = None
    """The columns of a CoNLL file with the token and the tag, counted from 1. More columns add nested entities."""
    token_columns: Annotated[Annotated[list[Text], Field(min_length=3, max_length=3)] | None, _OF_FILES] = None
    """For rows of one token each: the fields with the sentence's id, the token and the tag."""
    offsets: Annotated[Literal["characters", "utf-16"], _OF_FILES] = "characters"
    """What a span's `start` and `end` count. Tools that run in a browser may count an emoji as two, in `utf-16`."""
    label_separator: Annotated[Text | None, _OF_ROWS] = None
    """The separator between several labels in one cell, such as `;` in `billing;delivery`."""
    label_names: Annotated[Names | None, _OF_ROWS] = None
    """The names of the labels 0, 1, 2 and so on, or of the places in a `one_hot` label."""
    one_hot: Annotated[bool, _OF_ROWS] = False
    """The label is a list with a 0 or 1 for each class. Or each class has its own field, listed in `label_names`."""
    no_label: Annotated[_Marks, _OF_ROWS] = []
    """Values that mean no label, as in `[-1, '']`. Such a row is left out and counted, or in `test` only predicted."""
    first_choice: Annotated[Literal[0, 1, "A"] | None, _OF_ROWS] = None
    """For multiple choice, the label that stands for the first choice. By default 0, or the choice's own text."""

    @property
    def shares(self) -> dict[str, float]:
        """Returns the share of each split that is taken out of `train`."""
        given = {"test": self.test, "validation": 1 / self.folds if self.folds and self.fold else self.validation}
        return {split: share for split, share in given.items() if isinstance(share, float)}

    @field_validator("encoding")
    @classmethod
    def _check_encoding(cls, encoding: str | None) -> str | None:
        try:
            "a".encode(encoding or "utf-8")
        except LookupError:
            raise ValueError("Python knows no such encoding; Excel's usual one is cp1252") from None
        return encoding

    @field_validator("validation", "test", mode="wrap")
    @classmethod
    def _read_share(cls, value: object, otherwise: Callable[[object], object]) -> object:
        if isinstance(value, bool) or not isinstance(value, int | float):
            return otherwise(value)
        if not 0 < value < 1:
            raise ValueError("a share of the training rows must lie between 0 and 1")
        return value

    @model_validator(mode="after")
    def _check_weights(self) -> Self:
        if self.weights is not None and len(self.weights) != len(self.train):
            raise ValueError(f"weights has {len(self.weights)} entries, but train has {len(self.train)}")
        if self.weights and self.limit:
            raise ValueError("limit would leave out the later corpora; with weights, use train.max_steps")
        return self

    @model_validator(mode="after")
    def _check_shares_and_names(self) -> Self:
        if self.folds and self.validation:
            raise ValueError("folds take the place of validation, so give only one of the two")
        if self.fold and self.fold > (self.folds or 0):
            raise ValueError("fold is one of the folds, counted from 1, so it needs at least that many")
        if not self.folds and sum(self.shares.values()) >= 1:
            raise ValueError("the shares of validation and test leave no row to train on")
        if self.label_names and len(set(self.label_names)) < len(self.label_names):
            raise ValueError("label_names has a name twice")
        return self


class Lora(Section):
    rank: PositiveInt | None = None
    """Turns LoRA on: the encoder is frozen, and adapters of this rank learn at `encoder_lr`."""
    alpha: PositiveFloat | None = None
    """An adapter's output is multiplied by `alpha / rank`. By default, twice the rank."""
    dropout: Share = 0.0
    """The dropout rate on each adapter's input."""
    targets: Names | None = None
    """The linear layers to adapt, by the end of their names, as in `[query, value]`. By default, all."""
    export: Literal["merged", "adapter"] = "merged"
    """`model/` always holds merged weights. `adapter` also writes a peft adapter to `adapter/`."""

    @model_validator(mode="after")
    def _check_is_on(self) -> Self:
        if not self.rank and self.model_dump(exclude_defaults=True):
            raise ValueError("set train.lora.rank to turn LoRA on")
        return self


class RateChange(Section):
    """The peak rates from `step` on."""

    step: PositiveInt
    encoder_lr: NonNegative
    head_lr: NonNegative


class Train(Section):
    epochs: Annotated[Auto[PositiveInt], StartsAt(3), Trait.LENGTH] = AUTO
    """Passes over the training rows. `auto`: 3, or up to 75 if a new head would get fewer than 300 steps.
    Raise it to continue a run from its last checkpoint, even a finished run."""
    max_steps: Annotated[PositiveInt | None, Trait.LENGTH] = None
    """The number of optimizer steps to train for. It overrides `epochs`."""
    batch_size: PositiveInt = 32
    """Rows per optimizer step, in total over all workers and micro-batches."""
    max_tokens: Annotated[PositiveInt | Literal["auto"], Trait.NEUTRAL | Trait.INFERENCE] = "auto"
    """Tokens per micro-batch. Lower it to save memory; the batch size stays. `auto`: 2,048 on CPU, 8,192 on GPU."""
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    """The random seed for new weights, the order of rows, the augmentation and the dropout."""
    seeds: Annotated[Annotated[int, Field(ge=2, le=100)] | None, Trait.SCORING] = None
    """Train on this many seeds from `seed` on, and give the mean validation score with its spread. The first seed's
    model is exported."""

    encoder_lr: Annotated[Auto[NonNegative], StartsAt(1e-5)] = AUTO
    """The encoder's peak learning rate. `auto`: chosen for the model, the task and the run's length."""
    head_lr: Annotated[Auto[NonNegative], StartsAt(5e-4)] = AUTO
    """The peak learning rate of everything outside the encoder. `auto`: chosen likewise."""
    rate_changes: list[RateChange] = []
    """Changes of the peak rates during the run, each as `{step, encoder_lr, head_lr}`. A PBT sweep writes these."""
    layer_decay: Factor = 1.0
    """The top layer learns at `encoder_lr`, and each one below at this times the rate of the one above."""
    warmup: Share | PositiveInt = 0.1
    """Linear warm-up: a share of the steps if below 1, else a number of steps."""
    schedule: Literal["linear", "cosine", "constant", "step", "inverse_sqrt"] = "linear"
    """How the rates fall after the warm-up."""
    gamma: Factor = 0.1
    """What the `step` schedule multiplies the rates by."""
    gamma_every: PositiveInt | Literal["epoch"] = "epoch"
    """Steps between the falls of the `step` schedule."""
    optimizer: Literal["adamw", "adam"] = "adamw"
    """`adam` adds the weight decay to the gradient; `adamw` applies it to the weights."""
    betas: Annotated[list[Share], Field(min_length=2, max_length=2)] = [0.9, 0.999]
    """Adam's beta1 and beta2."""
    epsilon: PositiveFloat = 1e-8
    """Added to the optimizer's denominator."""
    weight_decay: NonNegative = 0.01
    """The optimizer's weight decay."""
    decay_biases_and_norms: bool = False
    """Whether weight decay applies to biases and norms too."""
    clip_norm: PositiveFloat | None = 1.0
    """The largest gradient norm; `null` does not clip."""
    freeze: Names | None = None
    """What not to train: `encoder`, `all_but_classifier`, or patterns of parameter names, as in
    `[encoder.embeddings, '*.bias']`."""
    lora: Lora = Lora()

    precision: Annotated[Literal["auto", "fp32", "bf16", "fp16"], Trait.EXPORTED | Trait.INFERENCE] = "auto"
    """The model is trained, tested and used in it. `auto`: bf16 on a GPU that has it, fp16 on an older one, and fp32 on
    a CPU, except for the training steps on one that has bf16."""
    half_weights: bool = False
    """Run on half-precision weights and update fp32 master weights, in place of autocast."""
    loss_scale: Annotated[float, Field(ge=1)] = 1024.0
    """Where fp16's dynamic loss scale starts."""
    tf32: bool = False
    """Let a GPU do fp32 matrix products in TF32."""
    reuse_masks: Annotated[Auto[bool], StartsAt(True)] = AUTO
    """On a CPU, cut each dropout mask from one fixed random sequence, which is faster than drawing it. `auto`: on."""
    gradient_checkpointing: Annotated[bool, Trait.NEUTRAL] = False
    """Compute each encoder layer again in the backward pass, to save memory."""
    compile: Annotated[bool, Trait.NEUTRAL] = False
    """Run the encoder's layers through `torch.compile`."""
    cuda_graphs: Annotated[bool | Literal["auto"], Trait.NEUTRAL] = "auto"
    """Replay the encoder from CUDA graphs, under `ddp` without checkpointing. `auto`: one GPU, in bf16."""

    metric: Annotated[str, Trait.SCORING | Trait.EXPORTED | Trait.INFERENCE] = "auto"
    """The validation metric that selects the best checkpoint, or `loss`. `auto` is the task's main one."""
    eval_every: Annotated[Auto[PositiveInt | Literal["epoch"]], StartsAt("epoch")] = AUTO
    """Steps between evaluations. The last step is always evaluated. `auto`: each `epoch`, or about ten times
    in all if the run added epochs for a small data set."""
    eval_at_start: bool = True
    """Also evaluate before training, as a baseline."""
    eval_rows: Annotated[PositiveInt | None, Trait.SCORING] = None
    """During training, score at most this many rows of each validation set. The export is scored on all."""
    patience: PositiveInt | None = None
    """Stop after this many evaluations in a row without a new best."""
    save_every: Annotated[Auto[PositiveInt | Literal["epoch"]], StartsAt("epoch"), Trait.NEUTRAL] = AUTO
    """Steps between checkpoints; `auto` is as for `eval_every`. The last step and each new best are always saved."""
    save_minutes: Annotated[PositiveFloat | None, Trait.NEUTRAL] = 15.0
    """Also save when this long has passed since the last checkpoint. `null`: never by the clock."""
    save_share: Annotated[Share, Trait.NEUTRAL] = 0.02
    """Save sooner than `save_minutes`, up to once a minute, while saving takes at most this share of the time."""
    keep_last: Annotated[PositiveInt, Trait.NEUTRAL] = 2
    """How many of the latest checkpoints are kept, beside the best."""
    log_every: Annotated[PositiveInt, Trait.NEUTRAL] = 10
    """Steps between lines of `metrics.jsonl`."""
    detect_anomaly: Annotated[bool, Trait.NEUTRAL] = False
    """Run in torch's anomaly mode, which is slow, and names the operation that made a NaN."""
    profile: Annotated[bool, Trait.NEUTRAL] = False
    """Write each worker's torch profiler trace of three early steps to `profile/`."""

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if self.half_weights and self.precision == "fp32":
            raise ValueError("half_weights needs a precision of bf16, fp16 or auto")
        if self.lora.rank and {"encoder", "all_but_classifier"} & set(self.freeze or ()):
            raise ValueError("that freeze would take in the adapters; LoRA freezes the rest of the encoder by itself")
        return self


class Scaling(Section):
    device: Annotated[Literal["auto", "cpu", "gpu"], Trait.INFERENCE] = "auto"
    """`auto` takes GPUs if the cluster has any."""
    accelerator_type: Annotated[str | None, Trait.INFERENCE] = None
    """A Ray accelerator type, such as `A100`, that each worker must have."""
    resources: Annotated[dict[str, PositiveFloat], Trait.INFERENCE] = {}
    """Ray resources for each worker, such as `{CPU: 8}`."""
    workers: Annotated[
        PositiveInt | Annotated[list[PositiveInt], Field(min_length=2, max_length=2)] | Literal["auto"], Trait.INFERENCE
    ] = "auto"
    """The number of training processes. `auto`: one per GPU, or per 16 cores of each node, up to `train.batch_size`.
    With `[min, max]`, the run grows and shrinks with the cluster."""
    strategy: Literal["ddp", "zero1", "zero2", "zero3", "fsdp"] = "ddp"
    """How the workers share the model. The `zero` strategies need DeepSpeed."""
    offload_optimizer: bool = False
    """Under a `zero` strategy, keep the optimizer's state in main memory, and update there."""
    offload_parameters: bool = False
    """Under `zero3`, keep the parameters in main memory."""
    deepspeed: Annotated[Text | dict[str, object] | None, Trait.FILE] = None
    """A DeepSpeed JSON file, or its entries, to merge into the configuration of a `zero` strategy."""
    collators: PositiveInt | Literal["auto"] = "auto"
    """Processes that build batches, for each worker. `auto`: 1 on CPU, 2 on GPU, and more if workers wait for data
    and cores are free."""
    timeout: Annotated[PositiveFloat, Trait.INFERENCE] = 1800.0
    """Seconds that a worker waits for another, or a run for nodes, before the run fails."""
    retries: Annotated[int, Field(ge=0), Trait.INFERENCE] = 3
    """If workers fail more than this many times before the next checkpoint, the run stops with an error."""

    @property
    def shards_weights(self) -> bool:
        return self.strategy in ("zero3", "fsdp")

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if isinstance(self.workers, list) and self.workers[0] > self.workers[1]:
            raise ValueError("workers is [min, max], with min no more than max")
        if self.offload_parameters and self.strategy != "zero3":
            raise ValueError("offload_parameters needs the strategy zero3")
        for key in ("offload_optimizer", "deepspeed"):
            if getattr(self, key) and not self.strategy.startswith("zero"):
                raise ValueError(f"{key} needs the strategy zero1, zero2 or zero3")
        return self


class Dimension(Section):
    """The values that a sweep may give one key."""

    log_uniform: _Range | None = None
    uniform: _Range | None = None
    choice: Annotated[list[object], Field(min_length=1)] | None = None
    grid: Annotated[list[object], Field(min_length=1)] | None = None

    @model_validator(mode="before")
    @classmethod
    def _check_kind(cls, value: object) -> object:
        if isinstance(value, cls):
            return value
        kinds = [kind for kind in value if value[kind] is not None] if isinstance(value, dict) else []
        if len(kinds) != 1 or kinds[0] not in cls.model_fields:
            raise ValueError(f"give one of {', '.join(cls.model_fields)}, as in {{uniform: [0, 0.2]}}")
        return value

    @model_validator(mode="after")
    def _check_range(self) -> Self:
        if self.bounds and self.bounds[0] >= self.bounds[1]:
            raise ValueError("a range is [low, high], with low below high")
        if self.log_uniform and self.log_uniform[0] <= 0:
            raise ValueError("a log_uniform range lies above 0")
        return self

    @property
    def bounds(self) -> list[float] | None:
        return self.log_uniform or self.uniform


_ClassName = Annotated[str, Field(pattern=r"^\w+(\.\w+)*:\w+$")]


class Tune(Section):
    trials: Annotated[PositiveInt | None, Trait.BUDGET] = None
    """The most settings to try. By default, as many as the search `rates`, a grid or `minutes` needs; otherwise 12."""
    minutes: Annotated[PositiveFloat | None, Trait.BUDGET] = None
    """The deadline for the trials, the export and the test. It counts from when the first trial starts to work."""
    models: Annotated[list[Text], Field(min_length=1)] | None = None
    """The starting models to choose from. A list in `model.name` means the same."""
    max_milliseconds: PositiveFloat | None = None
    """Under the search `timed`, rule out a model that takes longer than this to answer one row on a trial's device."""
    max_megabytes: PositiveFloat | None = None
    """Likewise, a model whose export would be larger than this."""
    space: dict[str, Dimension] = {}
    """The job keys to search, each with `log_uniform`, `uniform`, `choice` or `grid`. By default, the two learning
    rates."""
    search: Annotated[Auto[Literal["tpe", "random", "grid", "rates", "timed"] | _ClassName], StartsAt("tpe")] = AUTO
    """The search method. `auto`: `tpe` if the job names a `scheduler`, or its `space` has more than ranges of the two
    rates; otherwise `timed` if it has `minutes`, several models or a limit on them, and else `rates`. Or a searcher of
    Ray Tune's, as in `ray.tune.search.optuna:OptunaSearch`."""
    search_options: dict[str, Any] = {}
    """The arguments of that searcher, as in `{seed: 1}`."""
    scheduler: Annotated[Auto[Literal["asha", "none", "pbt"] | _ClassName], StartsAt("asha")] = AUTO
    """`asha`, which `auto` takes, stops weak trials early; `pbt` restarts them from a strong trial's checkpoint, with
    new rates. Or a scheduler of Ray Tune's, as in `ray.tune.schedulers:ASHAScheduler`."""
    scheduler_options: dict[str, Any] = {}
    """The arguments of that scheduler, as in `{grace_period: 2}`."""
    callbacks: Annotated[dict[_ClassName, dict[str, Any] | None], Trait.NEUTRAL] = {}
    """Callbacks of Ray Tune's, each with its arguments, as in `{'ray.tune.logger:CSVLoggerCallback': {}}`."""
    concurrency: Annotated[PositiveInt | Literal["auto"], Trait.NEUTRAL] = "auto"
    """How many trials run at once. `auto`: as many as fit, up to 16, and under `tpe` at most half the trials."""
    keep: Annotated[PositiveInt, Trait.NEUTRAL] = 1
    """How many of the best finished trials keep their best checkpoint."""
    average: Annotated[Auto[bool], StartsAt(True)] = AUTO
    """Average the weights of the best trials, and export that if it scores higher on validation. `auto`: on."""
    confirm_seeds: Annotated[Annotated[int, Field(ge=2)] | None, Trait.BUDGET] = None
    """Train the top three again on this many new seeds, to tell their differences from noise."""

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if self.search in ("rates", "timed") and self.scheduler not in (AUTO, "asha"):
            raise ValueError(
                f"the search {self.search} decides by itself how long trials train, so leave scheduler out"
            )
        for key in ("search", "scheduler"):
            if getattr(self, f"{key}_options") and ":" not in getattr(self, key):
                raise ValueError(f"{key}_options are for a class of Ray Tune's, which {key} names as module:Class")
        return self


class Track(Section):
    tensorboard: bool = True
    """Write event files to `tensorboard/` in the run's folder."""
    wandb: bool = False
    """Log to Weights & Biases. Needs `raytrain[wandb]`."""
    mlflow: bool = False
    """Log to the MLflow store in `MLFLOW_TRACKING_URI`. Without that, a submitted run keeps `mlflow.db` in its
    folder. Needs `raytrain[mlflow]`."""
    project: Text = "raytrain"
    """The W&B project, and the MLflow experiment."""
    model: bool = False
    """Also send the export to W&B and MLflow."""


class Job(Section):
    """Everything that decides a run."""

    name: Annotated[Text, Trait.NEUTRAL] = "run"
    """The run's name. Its files go to `<storage>/<name>`, and running the same name again resumes it."""
    storage: Annotated[Text, Trait.NEUTRAL] = "runs"
    """Where runs are kept: a folder that every node can reach, or a URI such as `s3://bucket/runs`."""
    storage_options: Annotated[dict[str, Text], Trait.NEUTRAL | Trait.INFERENCE] = {}
    """pyarrow's options for URIs that include none, as in `{endpoint_override: 'host:9000', scheme: http}`."""
    storage_timeout: Annotated[NonNegative, Trait.NEUTRAL] = 600.0
    """The run fails if remote storage does not answer for this many seconds."""
    task: Annotated[str, Trait.SCORING | Trait.EXPORTED | Trait.INFERENCE] = "extraction"
    """`extraction`, `token_classification`, `classification`, `regression`, `multiple_choice`, `seq2seq`,
    `causal_lm`, `embedding`, `reranking`, `preference`, or yours: `my.module:Task`."""
    task_options: Annotated[dict[str, Any], Trait.EXPORTED | Trait.INFERENCE] = {}
    """Settings for a task of your own, which reads them as `self.job.task_options`."""
    model: Model = Model()
    data: Data
    extraction: Annotated[Extraction, Trait.EXPORTED | Trait.INFERENCE] = Extraction()
    token_classification: Annotated[TokenClassification, Trait.EXPORTED | Trait.INFERENCE] = TokenClassification()
    classification: Annotated[Classification, Trait.EXPORTED] = Classification()
    regression: Annotated[Regression, Trait.EXPORTED] = Regression()
    seq2seq: Annotated[Seq2Seq, Trait.EXPORTED | Trait.INFERENCE] = Seq2Seq()
    causal_lm: Annotated[CausalLm, Trait.EXPORTED | Trait.INFERENCE] = CausalLm()
    embedding: Annotated[Embedding, Trait.EXPORTED | Trait.INFERENCE] = Embedding()
    mining: Annotated[Mining, Trait.EXPORTED | Trait.INFERENCE] = Mining()
    preference: Annotated[Preference, Trait.EXPORTED] = Preference()
    train: Annotated[Train, Trait.SAME_CORPUS | Trait.SAME_LOSS] = Train()
    scaling: Annotated[Scaling, Trait.NEUTRAL] = Scaling()
    tune: Annotated[Tune, Trait.SCORING] = Tune()
    track: Annotated[Track, Trait.NEUTRAL] = Track()

    @model_validator(mode="before")
    @classmethod
    def _refuse_secrets(cls, value: object, info: ValidationInfo) -> object:
        """Runs first, so that no other error quotes a secret. The context, if any, has the values that are new."""
        refuse_credentials(value if info.context is None else info.context)
        return value

    @model_validator(mode="before")
    @classmethod
    def _read_list_of_models(cls, value: object) -> object:
        """All other code then finds one name in `model.name`."""
        if not (isinstance(value, dict) and isinstance(model := value.get("model"), dict)):
            return value
        if not isinstance(names := model.get("name"), list | tuple):
            return value
        tune = value.get("tune") or {}
        if not isinstance(tune, dict | Tune):
            return value
        if dict(tune).get("models"):
            raise ValueError("tune.models: model.name is a list too; keep one of the two")
        return value | {"model": model | {"name": AUTO}, "tune": dict(tune) | {"models": list(names)}}

    @field_validator("task")
    @classmethod
    def _check_task(cls, task: str) -> str:
        if task not in (names := _registry().TASKS) and not re.fullmatch(r"\w+(\.\w+)*:\w+", task):
            raise ValueError(f"unknown task; {did_you_mean(task, names)} Your own is written module:Class")
        return task

    @field_validator("name")
    @classmethod
    def _check_name(cls, name: str) -> str:
        if "/" in name or "\\" in name or name.startswith("."):
            raise ValueError("a name has no slash and no leading dot; choose the folder with 'storage'")
        return name

    @model_validator(mode="after")
    def _check_searched_keys(self) -> Self:
        valid = [key for key, _ in keys.dotted_fields(Job)]
        for key in self.tune.space:
            if key not in valid:
                raise ValueError(f"tune.space: unknown key '{key}'; {did_you_mean(key, valid)}")
        return self

    @model_validator(mode="after")
    def _check_across_sections(self) -> Self:
        if self.train.cuda_graphs is True and (self.scaling.strategy != "ddp" or self.train.gradient_checkpointing):
            raise ValueError("train.cuda_graphs: they need the strategy ddp, and no gradient checkpointing")
        if self.model.warm_start.path and self.train.lora.rank:
            raise ValueError("model.warm_start: it cannot be combined with LoRA, whose base is model.name")
        if self.train.patience and not self.data.validation:
            raise ValueError("train.patience: early stopping needs data.validation")
        if self.train.seeds and not (self.data.validation or self.data.folds):
            raise ValueError("train.seeds: their scores are those on data.validation or data.folds, so give one")
        if self.tune.confirm_seeds and self.is_repeated:
            raise ValueError("tune.confirm_seeds: with data.folds or train.seeds, the best trials are repeated anyway")
        return self

    @model_validator(mode="after")
    def _check_for_task(self) -> Self:
        if spec := _registry().TASKS.get(self.task):
            if (preset := self.data.preset) and preset not in spec.presets:
                owner = next(each.name for each in _registry().TASKS.values() if preset in each.presets)
                raise ValueError(f"data.preset: {preset} is for the task {owner}")
            if self.data.corpus and not spec.reader.has_queries:
                raise ValueError(f"data.corpus: it holds passages to search, and the task {self.task} has no queries")
            spec.check_job(self)
        return self

    @property
    def is_repeated(self) -> bool:
        """Tells whether a score is the mean of several trainings."""
        return bool(self.train.seeds or (self.data.folds and not self.data.fold))

    @property
    def has_own_task(self) -> bool:
        return self.task not in _registry().TASKS

    @property
    def spec(self) -> "TaskSpec":
        """Returns the record of the job's task. This imports a user's class, which may inherit a record."""
        return cast("TaskSpec", _registry().spec_of(self.task))

    @classmethod
    def load(cls, path: str | os.PathLike[str] | None = None, overrides: Iterable[str] | Values = ()) -> Self:
        """Reads the job in a YAML file, and applies overrides, as `key=value` or a mapping. Either is enough alone."""
        mapping, places = yaml_file.read_mapping(locate(os.fspath(path)), model=cls) if path else ({}, {})
        if not isinstance(overrides, Mapping):
            overrides = dict(yaml_file.parse_override(each, cls) for each in overrides)
        return cls.build(mapping, overrides, places)

    @classmethod
    def build(cls, mapping: dict[str, object], values: Values, places: Mapping[str, str] | None = None) -> Self:
        """Builds a job from nested sections, which it changes, and dotted keys. `places` has each key's `file:line`.

        Sections without `places` are those of a job that was accepted before, perhaps by an earlier release.
        """
        mapping.setdefault("data", {})  # So that the error names `data.train`.
        model = mapping.get("model")
        if isinstance(model, dict) and (name := model.get("name", AUTO)) not in (AUTO, values.get("model.name", name)):
            model.pop("revision", None)  # It belongs to the model that it is written beside.
        for key, value in values.items():
            keys.assign(mapping, key, value)
        try:
            return cls.model_validate(mapping, context=values if places is None else None)
        except ValidationError as error:
            in_file = {key: place for key, place in (places or {}).items() if key not in values}
            raise UserError(keys.explain(error, cls, in_file)) from None

    def replace(self, values: Values) -> Self:
        """Returns a copy with dotted keys changed, as in `job.replace({"train.epochs": 1})`."""
        return self.build(self.model_dump(), values)

    def to_yaml(self) -> str:
        return yaml_file.dump(self.model_dump())

    def to_short_yaml(self) -> str:
        """Writes only what differs from the defaults."""
        return yaml_file.dump(self.model_dump(exclude_defaults=True))

    def auto_keys(self) -> list[str]:
        """Returns the keys that are left to the run to choose."""
        return [key for key in starting_values() if attrgetter(key)(self) in (AUTO, None)]

    def resolved(self, chosen: Values | None = None) -> Self:
        """Returns the job with each of its `auto_keys` at its value in `chosen`, or else at its starting value."""
        values = {**starting_values(), **(chosen or {})}
        changed = {key: values[key] for key in self.auto_keys() if values[key] != attrgetter(key)(self)}
        return self.replace(changed) if changed else self


def _registry() -> ModuleType:
    from raytrain.tasks import registry  # Its records take a `Job`, so it cannot be imported before this module.

    return registry


def unread_sections(job: Job) -> set[str]:
    """Returns the sections of other tasks. A task that is a user's own throughout may read any."""
    every = {section for spec in _registry().TASKS.values() for section in spec.sections}
    return every - {*(job.spec.sections or every)}


@cache
def starting_values() -> Values:
    """Returns the value that a run starts from, for each key that it may choose."""
    fields = keys.dotted_fields(Job)
    return {key: each.value for key, field in fields for each in field.metadata if isinstance(each, StartsAt)}


@cache
def keys_with(trait: Trait) -> Sequence[str]:
    fields = keys.dotted_fields(Job)
    return [key for key, field in fields if any(isinstance(each, Trait) and trait in each for each in field.metadata)]


def has_trait(key: str, trait: Trait) -> bool:
    return keys.is_within(key, keys_with(trait))


def dump_keys_with(trait: Trait, job: Job) -> dict[str, object]:
    """Returns the job's keys that have the trait, as nested sections."""
    wanted: dict[str, Any] = {}
    for key in keys_with(trait):
        keys.assign(wanted, key, True)
    return job.model_dump(include=wanted)
