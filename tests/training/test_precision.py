"""Half precision: what is held in it, what must stay out of it, and that a model is used as it was trained."""

import gc
import time
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM

import raytrain
from raytrain.inference.predictor import open_trained
from raytrain.storage.files import read_json, write_json
from raytrain.storage.run_folder import EXPORT_RECORD
from raytrain.training import export
from raytrain.training.batches import local_loader
from raytrain.training.loop import Trainer, create_strategy
from raytrain.training.model_setup import build_model
from raytrain.training.precision import Precision
from raytrain.training.tensors import rounded
from raytrain.training.world import World, watched
from tests.rigs import models
from tests.rigs.ranks import ALONE, CPU, Ranks, curve, finished, fit, fit_and_finish, interrupt_at, make_run
from tests.rigs.samples import MIXED, SHORT, make_job

TEXTS = [{"text": each["input"]} for each in MIXED]
PAIRS = [{"source": each["text"], "target": each["text"][:20]} for each in TEXTS]
BRIEF = SHORT | {"train.max_steps": 3, "model.dropout": 0.0, "train.eval_at_start": False}
LM = BRIEF | {"task": "causal_lm", "train.precision": "bf16", "causal_lm.max_new_tokens": 3}
LORA = LM | {"train.lora.rank": 2}
T4 = [(7, 5)]


@pytest.fixture(scope="module")
def pair():
    with Ranks(2) as ranks:
        yield ranks


@pytest.fixture(scope="module")
def half_llama(llama, tmp_path_factory):
    return models.save_in_bf16(llama, tmp_path_factory.mktemp("half") / "llama")


def matrices(model):
    """The precisions of its matrices, but for adapters."""
    return {each.dtype for name, each in model.named_parameters() if each.ndim > 1 and "lora_" not in name}


class Casts(TorchDispatchMode):
    """Notes each tensor that is converted from one precision to another."""

    def __init__(self):
        super().__init__()
        self.made = []

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        result = operator(*arguments, **options or {})
        if operator is torch.ops.aten._to_copy.default and result.dtype != arguments[0].dtype:
            self.made.append((result.shape, StorageWeakRef(result.untyped_storage())))
        return result


@pytest.mark.parametrize("half_weights", [False, True])
def test_frozen_layers_are_never_in_fp32_on_their_way_to_the_device(tmp_path, half_llama, monkeypatch, half_weights):
    run = make_run(make_job(tmp_path, half_llama, LORA | {"train.half_weights": half_weights}, train=TEXTS))
    model, moved = build_model(run.task, run.labels), []
    assert matrices(model.layers()) == {torch.bfloat16}
    monkeypatch.setattr(model, "to", lambda device: moved.append(matrices(model)) or model)
    create_strategy(model, run.job, ALONE)
    assert moved == [{torch.bfloat16}]


@pytest.mark.parametrize("family", ["llama", "mixtral", "gpt2"])
def test_holding_frozen_weights_in_half_precision_changes_no_loss(tmp_path, monkeypatch, family):
    whole = models.save_decoder(tmp_path / "whole", family, models.build_decoder_tokenizer())
    job = make_job(tmp_path, models.save_in_bf16(whole, tmp_path / "half"), LORA, train=TEXTS)
    halved, widened = make_run(job), make_run(job.replace({"name": "widened"}))
    interrupt_at(2, halved)
    held = list(fit(halved).strategy.model.parameters())
    assert sum(each.numel() for each in held if each.dtype == torch.bfloat16) > 0.6 * sum(map(torch.numel, held))
    monkeypatch.setattr(Precision, "frozen_in_half", lambda *_: set())
    fit(widened)
    # Experts compute in their weights' precision, whatever autocast says.
    assert curve(halved.folder) == pytest.approx(curve(widened.folder), rel=0.02 if family == "mixtral" else 0)


def test_a_model_is_exported_as_it_started_and_used_as_it_was_trained(tmp_path, half_llama):
    folder = finished(make_job(tmp_path, half_llama, LORA, train=TEXTS, validation=TEXTS, test=TEXTS))
    assert {each.dtype for each in load_file(folder.model / "model.safetensors").values()} == {torch.bfloat16}
    assert AutoModelForCausalLM.from_pretrained(folder.model).dtype == torch.bfloat16
    result = folder.read_result()
    assert result["validation"]["loss"] == result["test"]["loss"]  # Both are of the rounded weights.
    assert raytrain.evaluate(folder.path)["loss"] == result["test"]["loss"]
    in_fp32 = raytrain.evaluate(folder.path, overrides={"train.precision": "fp32"})["loss"]
    assert in_fp32 != result["test"]["loss"]
    assert in_fp32 == pytest.approx(result["test"]["loss"], rel=0.02)
    assert matrices(open_trained(str(folder.path), {}).load(CPU)) == {torch.bfloat16}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_an_export_keeps_updates_that_are_smaller_than_its_precision(dtype):
    start = torch.linspace(-2, 2, 100_000).to(dtype).view(100, -1)
    weights = {"frozen": start.float(), "trained": start.float() + 1e-4}
    [stored], [again] = (rounded([weights], dtype) for _ in range(2))
    assert torch.equal(stored["frozen"], start)
    assert (stored["trained"].float() - start).mean().item() == pytest.approx(1e-4, rel=0.1)
    assert torch.equal(stored["trained"], again["trained"])


@pytest.mark.parametrize(
    ("stated", "capabilities", "stored"),
    [("auto", [], "fp32"), ("bf16", [], "bf16"), ("auto", T4, "auto"), ("bf16", [(9, 0)], "auto")],
)
def test_an_export_stores_a_precision_that_suits_another_device(tmp_path, llama, stated, capabilities, stored):
    run = make_run(make_job(tmp_path, llama, LM | {"train.precision": stated, "train.max_steps": 1}, train=TEXTS))
    world = type("Gpus", (World,), {"gpu_capabilities": lambda _: capabilities})(CPU)
    export.export_model(run, world, fit(run).progress, run.folder)
    assert open_trained(str(run.folder.model), {}).task.job.train.precision == stored
    record = read_json(run.folder.model / EXPORT_RECORD)
    del record["job"]["train"]["precision"]
    write_json(run.folder.model / EXPORT_RECORD, record)
    assert open_trained(str(run.folder.model), {}).task.job.train.precision == "fp32"


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_a_regression_head_keeps_its_digits_and_its_range(tmp_path, encoder, precision):
    rows = [each | {"label": 500_000 + index} for index, each in enumerate(TEXTS)]
    values = BRIEF | {"task": "regression", "train.precision": precision}
    folder = finished(make_job(tmp_path, models.save_in_bf16(encoder(), tmp_path / "half"), values, train=rows))
    found = [row["prediction"] for row in raytrain.predict(folder.path, TEXTS)]
    assert found == pytest.approx([500_000 + len(rows) / 2] * len(rows), abs=len(rows))


@pytest.fixture(scope="module")
def loud_t5(tmp_path_factory):
    """As in FLAN-T5, its feed-forward layers give numbers that fp16 does not have."""
    models.save_t5(folder := tmp_path_factory.mktemp("loud"), feed_forward_proj="gated-gelu")
    weights = load_file(folder / "model.safetensors")
    louder = {name: each * 1e5 for name, each in weights.items() if name.endswith(".wo.weight")}
    save_file(weights | louder, folder / "model.safetensors", {"format": "pt"})
    return str(folder)


@pytest.mark.parametrize("lora", [None, 2])
def test_t5_trains_and_is_tested_in_fp16(tmp_path, loud_t5, lora):
    values = BRIEF | {"task": "seq2seq", "train.lora.rank": lora, "train.loss_scale": 16.0}
    job = make_job(tmp_path, loud_t5, values, train=PAIRS, test=PAIRS[:2])
    exact, half = (fit_and_finish(make_run(job.replace({"name": p, "train.precision": p}))) for p in ("fp32", "fp16"))
    assert half["skipped_steps"] == 0
    assert half["test"]["loss"] == pytest.approx(exact["test"]["loss"], rel=0.01)


def test_auto_takes_fp32_for_t5_where_fp16_would_mean_half_weights(tmp_path, t5, llama):
    def chosen(model, task, rows, strategy):
        run = make_run(make_job(tmp_path / task, model, {"task": task, "scaling.strategy": strategy}, train=rows))
        return Precision.of(run.job, T4, run.task.meta_model(run.labels))

    assert chosen(t5, "seq2seq", PAIRS, "ddp") == Precision(torch.float16)
    assert chosen(t5, "seq2seq", PAIRS, "zero2") == Precision(torch.float32)
    assert chosen(llama, "causal_lm", TEXTS, "zero2") == Precision(torch.float16, half_weights=True)


def copies_after_a_pass(run, world):
    """How many copies of a feed-forward matrix in half precision were made in a forward pass, and outlive it."""
    strategy = create_strategy(build_model(run.task, run.labels), run.job, world)
    [batch] = next(iter(local_loader(run, world)(range(1, 2))))
    with Casts() as casts:
        loss = strategy.runner(batch.inputs)
    gc.collect()
    copies = [storage for shape, storage in casts.made if sorted(shape) == [32, 48]]
    alive = sum(not each.expired() for each in copies)
    del loss
    strategy.close()
    return len(copies), alive


@pytest.mark.parametrize("values", [LM, LORA], ids=["whole", "lora"])
def test_by_default_a_cpu_keeps_no_half_copy_of_a_large_model(tmp_path, half_llama, monkeypatch, values):
    monkeypatch.setattr("raytrain.training.precision.cpu_has_bf16", lambda: True)
    monkeypatch.setattr("raytrain.training.precision._LEAST_WIDTH", 0)
    run = make_run(make_job(tmp_path, half_llama, values | {"train.precision": "auto"}, train=TEXTS))
    assert copies_after_a_pass(run, ALONE) == (6, 6)
    monkeypatch.setattr("raytrain.training.precision._MOST_WEIGHTS_TO_COPY", 0)
    assert copies_after_a_pass(run, ALONE) == (6, 0)


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["fsdp", "zero3"])
@pytest.mark.parametrize("values", [LM, LORA], ids=["whole", "lora"])
def test_a_sharded_worker_keeps_no_half_copy_of_the_layers(tmp_path, half_llama, pair, strategy, values):
    job = make_job(tmp_path, half_llama, values, train=TEXTS, test=TEXTS)
    alone, run = make_run(job), make_run(job.replace({"name": "sharded", "scaling.strategy": strategy}))
    made = 0 if values is LORA and strategy == "fsdp" else 6
    assert pair(copies_after_a_pass, run) == [(made, 0)] * 2
    expected, [result, _] = fit_and_finish(alone), pair(fit_and_finish, run)
    assert curve(run.folder) == pytest.approx(curve(alone.folder), rel=0.02)
    assert result["test"]["loss"] == pytest.approx(expected["test"]["loss"], rel=0.02)


def fit_as_under_cudnn(run, world):
    @torch.no_grad()
    def flatten_parameters(lstm):
        for weight in (each for each in lstm._flat_weights if type(each) is nn.Parameter):
            weight.set_(weight.clone())

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(nn.LSTM, "flatten_parameters", flatten_parameters)
        fit(run, world)


@pytest.mark.slow
def test_a_sharded_lstm_trains_on_its_new_weights_under_cudnn(tmp_path, pair):
    size = {"width": 16, "encoder_layers": 1, "decoder_layers": 1, "tokenizer": {"kind": "whitespace"}}
    values = BRIEF | {"task": "seq2seq", "seq2seq": size, "train.encoder_lr": 0.03, "train.head_lr": 0.03}
    job = make_job(tmp_path, "lstm", values, train=PAIRS)
    alone, run = make_run(job), make_run(job.replace({"name": "sharded", "scaling.strategy": "fsdp"}))
    fit(alone)
    pair(fit_as_under_cudnn, run)
    assert curve(run.folder) == pytest.approx(curve(alone.folder), rel=1e-4)


def export_slowly(run, world):
    progress, write_model = Trainer(run, world, print).fit(local_loader(run, world)), export.write_model
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(export, "write_model", lambda *arguments: time.sleep(3) or write_model(*arguments))
        watched(partial(export.export_model, run, world, progress, run.folder), world, run.job.scaling.timeout)


@pytest.mark.slow
def test_an_export_may_take_longer_than_the_workers_wait_for_each_other(tmp_path, llama, pair):
    run = make_run(make_job(tmp_path, llama, LM | {"scaling.timeout": 1.5}, train=TEXTS))
    pair(export_slowly, run)
    assert (run.folder.model / EXPORT_RECORD).exists()
