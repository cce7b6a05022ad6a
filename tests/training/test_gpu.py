"""The CUDA paths on one GPU, against fp32 on the CPU."""

from functools import partial

import pytest
import torch

from raytrain import TrainingError
from tests.rigs import chats
from tests.rigs.models import FAMILIES, build_decoder_tokenizer, save_decoder
from tests.rigs.ranks import Ranks, curve, fit, fit_and_finish, fit_until, make_run
from tests.rigs.samples import KINDS, MIXED, SHORT, make_job, row
from tests.rigs.sequences import ROWS, job_for

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

STRATEGIES = ["ddp", "zero1", "zero2", "zero3", "fsdp"]
EXACT = SHORT | {"train.max_steps": 4, "model.dropout": 0.0, "train.loss_scale": 2}
EXACT |= {"train.encoder_lr": 1e-4, "train.head_lr": 5e-4}  # The tolerances hold at these rates.
TOLERANCES = {"fp32": 1e-4, "bf16": 0.1, "fp16": 0.02}


@pytest.fixture(scope="module")
def gpu():
    with Ranks(1, torch.device("cuda", 0), "nccl") as ranks:
        yield lambda function, run: ranks(function, run)[0]


def assert_follows_the_cpu(gpu, folder, model, values, on_both=None):
    job = make_job(folder, model, EXACT | (on_both or {}), train=MIXED, validation=MIXED[:3], test=MIXED[:3])
    on_cpu, on_gpu = make_run(job), make_run(job.replace({"name": "gpu", **values}))
    expected, result = fit_and_finish(on_cpu), gpu(fit_and_finish, on_gpu)
    tolerance = TOLERANCES[values["train.precision"]]
    assert curve(on_gpu.folder) == pytest.approx(curve(on_cpu.folder), rel=tolerance)
    assert result["test"]["loss"] == pytest.approx(expected["test"]["loss"], rel=tolerance)
    assert min(curve(on_gpu.folder, "peak_allocated_bytes", "peak_reserved_bytes")) > 0


@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize("family", FAMILIES)
def test_each_encoder(gpu, tmp_path, checkpoint, family, precision):
    assert_follows_the_cpu(gpu, tmp_path, checkpoint(family), {"train.precision": precision})


@pytest.mark.parametrize("half_weights", [False, True])
@pytest.mark.parametrize("counting_layer", ["count_lstm_moe", "count_lstm_v2"])
def test_each_head(gpu, tmp_path, checkpoint, counting_layer, half_weights):
    model = checkpoint("modernbert", counting_layer=counting_layer, token_pooling="mean")
    values = {"train.precision": "bf16", "train.half_weights": half_weights, "train.gradient_checkpointing": True}
    assert_follows_the_cpu(gpu, tmp_path, model, values)


@pytest.mark.parametrize(
    ("precision", "half_weights"), [("fp32", False), ("bf16", False), ("bf16", True), ("fp16", True)]
)
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_each_strategy(gpu, tmp_path, checkpoint, strategy, precision, half_weights):
    values = {"scaling.strategy": strategy, "train.precision": precision, "train.half_weights": half_weights}
    assert_follows_the_cpu(gpu, tmp_path, checkpoint("deberta-v2"), values)


@pytest.mark.parametrize(
    "values",
    [
        *({"scaling.strategy": strategy} for strategy in STRATEGIES),
        {"train.precision": "fp32", "train.cuda_graphs": True},
        {"train.precision": "fp16"},
        {"train.half_weights": True},
    ],
    ids=str,
)
@pytest.mark.parametrize("start", ["new heads", "checkpoint"])
def test_boundary_heads(gpu, tmp_path, encoder, boundary, start, values):
    model = (boundary if start == "checkpoint" else encoder)("deberta-v2")
    on_both = {"extraction.architecture": "boundary"}
    assert_follows_the_cpu(gpu, tmp_path, model, {"train.precision": "bf16"} | values, on_both)


@pytest.mark.parametrize("strategy", ["zero1", "zero2", "zero3"])
def test_offload(gpu, tmp_path, checkpoint, strategy):
    scaling = {"strategy": strategy, "offload_optimizer": True, "offload_parameters": strategy == "zero3"}
    assert_follows_the_cpu(gpu, tmp_path, checkpoint(), {"scaling": scaling, "train.precision": "fp32"})


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_fp16_overflows_are_skipped_and_the_scale_resumes(gpu, tmp_path, checkpoint, strategy):
    values = EXACT | {"scaling.strategy": strategy, "train.precision": "fp16", "train.loss_scale": 2.0**13}
    values |= {"train.max_steps": 10, "train.save_every": 2}
    run = make_run(make_job(tmp_path, checkpoint(), values, train=MIXED, validation=MIXED[:1]))
    gpu(partial(fit_until, 3), run)
    skipped = gpu(fit_and_finish, run)["skipped_steps"]
    assert 0 < skipped == curve(run.folder, "grad_norm").count(None) < 10
    assert curve(run.folder, "loss_scale")[-1] == 2.0 ** (13 - skipped)


@pytest.mark.parametrize("family", ["bert", "deberta-v2"])
def test_dropout_follows_the_seed_through_recomputation(gpu, tmp_path, checkpoint, family):
    job = make_job(
        tmp_path, checkpoint(family), SHORT | {"train.max_steps": 2, "train.cuda_graphs": False}, train=MIXED
    )
    changes = {"a": {}, "b": {"train.gradient_checkpointing": True}, "c": {"model.dropout": 0.0}}
    plain, again, without = runs = [make_run(job.replace({"name": name, **values})) for name, values in changes.items()]
    for run in runs:
        gpu(fit_and_finish, run)
    assert curve(again.folder) == pytest.approx(curve(plain.folder), rel=2e-3)
    assert curve(without.folder) != pytest.approx(curve(plain.folder), rel=2e-3)


def test_running_out_of_memory_names_the_row(gpu, tmp_path, encoder):
    job = make_job(tmp_path, encoder(), {"task": "tests.rigs.faulty:Greedy"}, train=[row("HUGE", entities={"a": []})])
    with pytest.raises(TrainingError, match=r"train.jsonl:1, of \d+ tokens, does not fit even alone"):
        gpu(fit, make_run(job))


@pytest.mark.parametrize(
    "values", [{}, {"train.max_tokens": 100}, {"train.freeze": "encoder"}, {"train.lora.rank": 2}], ids=str
)
@pytest.mark.parametrize("family", ["bert", "deberta-v2", "modernbert"])
def test_cuda_graphs_do_not_change_the_training(gpu, tmp_path, checkpoint, family, values):
    exact = {"train.precision": "fp32", "train.cuda_graphs": True}
    assert_follows_the_cpu(gpu, tmp_path, checkpoint(family), exact, values | {"train.max_steps": 12})


def test_cuda_graphs_under_ddp(tmp_path, checkpoint):
    with Ranks(2, torch.device("cuda", 0), backend="gloo") as ranks:  # NCCL wants a GPU for each rank.

        def gpu(function, run):
            return ranks(function, run)[0]

        values = {"train.precision": "fp32", "train.cuda_graphs": True, "train.max_tokens": 100}
        assert_follows_the_cpu(gpu, tmp_path, checkpoint("deberta-v2"), values)


@pytest.mark.parametrize("family", ["bert", "deberta-v2"])
def test_dropout_in_a_graph_is_fresh_at_each_step_and_resumes(gpu, tmp_path, checkpoint, family):
    values = SHORT | {"train.save_every": 3, "train.encoder_lr": 0.0, "train.head_lr": 0.0, "train.batch_size": 1}
    values |= {"extraction.augment.enabled": False, "extraction.drop_negative_spans": 0.0}
    job = make_job(tmp_path, checkpoint(family), values, train=KINDS["classifications"][:1], validation=MIXED[:1])
    whole, broken = make_run(job), make_run(job.replace({"name": "broken"}))
    gpu(fit_and_finish, whole)
    gpu(partial(fit_until, 4), broken)
    gpu(fit_and_finish, broken)
    assert len(set(curve(whole.folder, "loss"))) > 5
    assert curve(broken.folder, "loss") == curve(whole.folder, "loss")


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(
    ("family", "kind"), list(zip(["bert", "modernbert", "mpnet", "deberta-v2"], ROWS, strict=True))
)
def test_sequence_tasks(gpu, tmp_path, encoder, family, kind, precision):
    values = {"train.cuda_graphs": True, "train.precision": precision}
    job = job_for(kind, tmp_path, encoder(family), EXACT, test=ROWS[kind])
    on_cpu, on_gpu = make_run(job), make_run(job.replace({"name": "gpu", **values}))
    fit(on_cpu)
    gpu(fit_and_finish, on_gpu)
    assert curve(on_gpu.folder) == pytest.approx(curve(on_cpu.folder), rel=TOLERANCES[precision])


@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize("family", ["gpt2", "qwen2", "bloom"])
def test_each_language_model(gpu, tmp_path, family, precision):
    model = save_decoder(tmp_path / "model", family, build_decoder_tokenizer())
    values = EXACT | {"task": "causal_lm", "causal_lm": {"generate": True, "max_new_tokens": 4}}
    job = make_job(tmp_path, model, values, train=chats.ROWS, test=chats.ROWS)
    on_cpu, on_gpu = make_run(job), make_run(job.replace({"name": "gpu", "train.precision": precision}))
    expected, result = fit_and_finish(on_cpu), gpu(fit_and_finish, on_gpu)
    assert curve(on_gpu.folder) == pytest.approx(curve(on_cpu.folder), rel=TOLERANCES[precision])
    assert result["test"]["loss"] == pytest.approx(expected["test"]["loss"], rel=TOLERANCES[precision])
