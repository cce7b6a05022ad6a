"""Every strategy sums the gradients of one worker, tensor by tensor, whatever kernels a rank's own rows pick."""

from contextlib import ExitStack
from functools import partial
from unittest.mock import patch

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from raytrain.models import causal_attention, encoder, kernels, t5
from raytrain.storage.checkpoints import Checkpoints
from raytrain.tasks.sequence.classification import ClassificationTask
from raytrain.training.tensors import StoredTensors
from tests.rigs.ranks import Ranks, fit, make_run
from tests.rigs.samples import MIXED, make_job, mood, row

STRATEGIES = ["ddp", "zero1", "zero2", "zero3", "fsdp"]
# The weights stay as they are, so Adam's first moment is a weighted sum of the steps' own gradients.
STILL = {"train.encoder_lr": 0.0, "train.head_lr": 0.0, "train.clip_norm": None, "model.dropout": 0.0}
STILL |= {"train.batch_size": 3, "train.max_steps": 3, "train.max_tokens": 150}
# Small buckets and no parameter left whole, as in a large model.
AS_IF_LARGE = {"zero_optimization": {"stage3_param_persistence_threshold": 0, "reduce_bucket_size": 3000}}
LONG = "Mira met Nils in Oslo" + " and then" * 45
# Each step has one long row or none, so one rank has more tokens than the fast product needs, and the other fewer.
TEXTS = [LONG, "Mira left", "Mira is in Oslo", "So did Mira", "Mira", "Not Mira", "Mira met Nils"]
PAIRS = [{"source": text, "target": text} for text in TEXTS]
SCRATCH = {"task": "seq2seq", "seq2seq": {"width": 16, "encoder_layers": 2, "decoder_layers": 2}}
SCRATCH |= {"seq2seq.tokenizer.kind": "whitespace"}
SPANS = [row(text, entities={"person": ["Mira"]}) for text in TEXTS]
CLASSES = [{"text": text, "label": "abc"[index % 3]} for index, text in enumerate(TEXTS)]
TASKS = {
    "extraction": ([*SPANS[:2], row("Fine", classifications=[mood("calm")]), *MIXED[-6:]], {"extraction.guided": True}),
    "tagging": (SPANS, {"task": "token_classification"}),
    "classification": (CLASSES, {"task": "classification"}),
    "lora": (CLASSES, {"task": "classification", "train.lora.rank": 2}),
    "regression": ([{"text": text, "label": len(text)} for text in TEXTS], {"task": "regression"}),
    "multiple_choice": (
        [
            {"context": text, "choices": ["a", "b", "c"][: 2 + index % 2], "label": 1}
            for index, text in enumerate(TEXTS)
        ],
        {"task": "multiple_choice"},
    ),
    "t5": (PAIRS, {"task": "seq2seq"}),
    "transformer": (PAIRS, SCRATCH),
    "lstm": (PAIRS, SCRATCH),
    "llama": (PAIRS, {"task": "causal_lm"}),
}


@pytest.fixture(scope="module")
def pair():
    with Ranks(2) as ranks:
        yield ranks


def fit_on_kernels(path, run, world):
    """`cpu` has the fast products at any width. Under `mixed`, the second rank has the kernels of a GPU."""
    with ExitStack() as stack:
        # ZeRO 3 replaces this for good, with one that hands over its gradients as the fast product does.
        stack.enter_context(patch.object(torch.nn.functional, "linear", torch.nn.functional.linear))
        stack.enter_context(patch.object(kernels, "_LEAST_WEIGHTS", 0))
        stack.enter_context(patch.object(kernels, "onednn_is_faster", torch.backends.mkldnn.is_available))
        for module in (kernels, encoder, causal_attention, t5) if path == "mixed" and world.rank else ():
            stack.enter_context(patch.object(module, "runs_eagerly_on_cpu", lambda _: False))
        fit(run, world)


def gradients(run):
    stored = StoredTensors(Checkpoints(run.folder).at(run.steps), "optimizer").all()
    return {name: value for name, value in stored.items() if name.endswith("/exp_avg")}


def assert_same_gradients(run, alone, tolerance=1e-4):
    found, expected = gradients(run), gradients(alone)
    largest = max(float(each.norm()) for each in expected.values())
    assert largest > 0
    assert found.keys() == expected.keys()
    for name, value in expected.items():  # Some are 0 but for rounding, such as that of the keys' bias.
        assert (found[name] - value).norm() <= tolerance * max(value.norm(), 0.01 * largest), name


def under(strategy, job, name, **zero):
    entries = {"zero_optimization": AS_IF_LARGE["zero_optimization"] | zero} if strategy.startswith("zero") else None
    return make_run(
        job.replace({"name": f"{strategy}-{name}", "scaling": {"strategy": strategy, "deepspeed": entries}})
    )


@pytest.mark.slow(but="classification")
@pytest.mark.parametrize("task", TASKS)
def test_each_task_under_each_strategy_and_kernel(tmp_path, encoder, t5, llama, pair, task):
    rows, values = TASKS[task]
    model = {"t5": t5, "llama": llama, "transformer": task, "lstm": task}.get(task, encoder())
    job = make_job(tmp_path, model, STILL | values, train=rows)
    fit(alone := make_run(job))
    # ZeRO 2 and 3 exchange each gradient as it comes, so only there does the kernel of every rank matter.
    for strategy, path in [*((each, "mixed") for each in STRATEGIES), ("zero2", "cpu"), ("zero3", "cpu")]:
        pair(partial(fit_on_kernels, path), run := under(strategy, job, path))
        assert_same_gradients(run, alone)


@pytest.mark.slow
@pytest.mark.parametrize("half_weights", [False, True])
def test_half_precision_products_that_are_filled_up(tmp_path, encoder, pair, half_weights):
    values = STILL | {"task": "classification", "train.precision": "bf16", "train.half_weights": half_weights}
    job = make_job(tmp_path, encoder(), values, train=CLASSES)
    fit(alone := make_run(job))
    for strategy in STRATEGIES:
        pair(partial(fit_on_kernels, "cpu"), run := under(strategy, job, "half"))
        assert_same_gradients(run, alone, 0.1)


@pytest.mark.slow
@pytest.mark.parametrize("entries", [{"overlap_comm": True}, {"contiguous_gradients": False}], ids=str)
@pytest.mark.parametrize("strategy", ["zero1", "zero2", "zero3"])
def test_usual_entries_of_a_deepspeed_file(tmp_path, encoder, pair, strategy, entries):
    job = make_job(tmp_path, encoder(), STILL | {"task": "classification"}, train=CLASSES)
    fit(alone := make_run(job))
    pair(partial(fit_on_kernels, "cpu"), run := under(strategy, job, "own", **entries))
    assert_same_gradients(run, alone)


class Routed(ClassificationTask):
    """Long micro-batches use one weight and short ones another of the same size, as with experts."""

    def build_model(self, labels, export=None):
        model = super().build_model(labels, export)
        model.of_long, model.of_short = (torch.nn.Parameter(torch.ones(())[None]) for _ in range(2))
        forward = model.forward
        model.forward = lambda inputs: (
            forward(inputs) * (model.of_long if len(inputs.packed.token_ids) > 64 else model.of_short).sum()
        )
        return model


@pytest.mark.slow
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_weight_that_only_one_rank_uses(tmp_path, encoder, pair, strategy):
    values = STILL | {"task": "tests.training.test_gradients:Routed", "train.max_tokens": 1}
    job = make_job(tmp_path, encoder(), values, train=CLASSES)
    fit(alone := make_run(job))
    pair(partial(fit_on_kernels, "cpu"), run := under(strategy, job, "routed"))
    assert_same_gradients(run, alone)


class Reentrant(ClassificationTask):
    def build_model(self, labels, export=None):
        model = super().build_model(labels, export)
        for block in model.blocks():
            block.forward = partial(checkpoint, block.forward, use_reentrant=True)
        return model


@pytest.mark.slow
def test_a_gradient_that_comes_after_its_turn_stops_the_run(tmp_path, encoder):
    job = make_job(tmp_path, encoder(), STILL | {"task": "tests.training.test_gradients:Reentrant"}, train=CLASSES)
    with Ranks(2) as ranks, pytest.raises(Exception, match="use_reentrant=False"):
        ranks(partial(fit_on_kernels, "cpu"), under("zero2", job, "reentrant"))
