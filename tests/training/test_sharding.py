"""Models larger than a worker: loading only a part, saving it, and going on from any parts."""

import shutil
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import raytrain
from raytrain import TrainingError, UserError
from raytrain.reporting.summary import describe_check
from raytrain.storage.checkpoints import KINDS, Checkpoints
from raytrain.storage.files import read_json, write_json
from raytrain.training import export, model_setup, tensors
from raytrain.training.model_setup import build_model
from raytrain.training.tensors import StoredTensors
from tests.rigs import models, sequences
from tests.rigs.files import flip_a_byte
from tests.rigs.ranks import ALONE, Ranks, curve, finished, fit, fit_and_finish, fit_until, make_run, trained_steps
from tests.rigs.samples import MIXED, SHORT, make_job
from tests.rigs.strategies import EXACT, under
from tests.rigs.translations import UNEVEN_PAIRS

TEXTS = [{"text": each["input"]} for each in MIXED]
LM = EXACT | {"task": "causal_lm", "train.batch_size": 8}


@pytest.fixture(scope="module")
def pair():
    with Ranks(2) as ranks:
        yield ranks


@pytest.fixture(scope="module")
def four():
    with Ranks(4) as ranks:
        yield ranks


def files_behind(weights):
    """The file that each tensor is a map of, or None."""
    maps = [line.split() for line in Path("/proc/self/maps").read_text().splitlines()]
    ranges = [(range(*(int(end, 16) for end in each[0].split("-"))), each[5]) for each in maps if len(each) > 5]
    return {next((Path(file).name for at, file in ranges if each.data_ptr() in at), None) for each in weights}


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux")
@pytest.mark.parametrize("half", [False, True])
@pytest.mark.parametrize("case", ["fresh heads", "gliner2", "classification", "tagging", "t5", "gemma"])
def test_a_model_stays_in_its_file_and_starts_as_one_loaded_whole(
    tmp_path, encoder, checkpoint, t5, monkeypatch, case, half
):
    model, rows, values = {
        "fresh heads": lambda: (encoder(), MIXED, {}),
        "gliner2": lambda: (checkpoint(), MIXED, {}),
        "classification": lambda: (encoder(), sequences.ROWS["multi"], {"task": "classification"}),
        "tagging": lambda: (encoder("modernbert"), MIXED[:2], {"task": "token_classification"}),
        "t5": lambda: (t5, UNEVEN_PAIRS, {"task": "seq2seq"}),
        # It scales its embeddings by a buffer, which would be rounded in a model that was built in bf16.
        "gemma": lambda: (models.save_decoder(tmp_path / "g", "gemma2", models.build_decoder_tokenizer()), TEXTS, LM),
    }[case]()
    model = models.save_in_bf16(model, tmp_path / "half") if half else model
    job = make_job(tmp_path, model, values | {"train.lora.rank": 2}, train=rows)
    run = make_run(job)
    mapped = build_model(run.task, run.labels)
    monkeypatch.setattr(model_setup, "mapping_weights", nullcontext)
    plain = build_model(run.task, run.labels)
    layers = [each for block in mapped.blocks() for each in block.parameters() if not each.requires_grad]
    assert files_behind(layers) == {"model.safetensors"}
    expected, ours = ({**dict(each.named_buffers()), **each.float().state_dict()} for each in (plain, mapped))
    torch.testing.assert_close(ours, expected, rtol=0, atol=0)


def test_a_file_of_mixed_precision_is_not_rounded(tmp_path, llama):
    weights = load_file(Path(models.save_in_bf16(llama, tmp_path / "mixed"), "model.safetensors"))
    weights[name := "model.layers.1.input_layernorm.weight"] = torch.full([32], 1.001)
    save_file(
        {key: each.clone() for key, each in weights.items()}, tmp_path / "mixed/model.safetensors", {"format": "pt"}
    )
    run = under("fsdp", make_job(tmp_path, str(tmp_path / "mixed"), LM, train=TEXTS))
    assert torch.equal(build_model(run.task, run.labels).get_parameter(name), weights[name])


def resume_and_finish(run, world):
    """The steps that were trained, the test's loss, and the share of the export that this rank held to score it."""
    seen, shares, for_scoring = [], [], export.load_for_scoring

    def measuring(*arguments):
        parameters = list((model := for_scoring(*arguments)).parameters())
        shares.append(sum(each.to_local().numel() for each in parameters) / sum(map(torch.numel, parameters)))
        return model

    fit(run, world, seen.append)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(export, "load_for_scoring", measuring)
        return trained_steps(seen), fit_and_finish(run, world)["test"]["loss"], shares


@pytest.mark.slow
@pytest.mark.parametrize(
    ("first", "second", "values"),
    [
        ("fsdp", "zero3", {}),
        ("zero3", "fsdp", {"train.freeze": "*.layers.0"}),
        ("fsdp", "fsdp", {"train.lora.rank": 3}),
    ],
)
def test_a_run_on_four_workers_goes_on_on_two(tmp_path, llama, four, pair, first, second, values):
    job = make_job(
        tmp_path, models.save_in_bf16(llama, tmp_path / "half"), LM | values, train=TEXTS, validation=TEXTS, test=TEXTS
    )
    alone, begun, ended = make_run(job), under(first, job, {"name": "moved"}), under(second, job, {"name": "moved"})
    expected = fit_and_finish(alone)["test"]["loss"]
    four(partial(fit_until, 5), begun)
    checkpoint = Checkpoints(begun.folder).at(5)
    assert read_json(checkpoint.path / "state.json")["format"] == 2
    for kind in KINDS:
        sizes = [sum(map(len, load_file(*part.glob("*.safetensors")).values())) for part in checkpoint.parts(kind)]
        assert len(sizes) == 4
        assert max(sizes) < 0.3 * sum(sizes)
        assert load_file(checkpoint.file(kind)).keys() <= {"updates"}

    [(steps, loss, shares), _] = pair(resume_and_finish, ended)
    assert steps == [6, 7, 8, 9, 10]
    assert curve(ended.folder) == pytest.approx(curve(alone.folder), rel=1e-4)
    assert loss == pytest.approx(expected, rel=1e-4)
    assert shares == [0.5]


@pytest.mark.slow
@pytest.mark.parametrize("harm", [flip_a_byte, Path.unlink])
def test_a_damaged_part_falls_back_on_the_checkpoint_before(tmp_path, llama, pair, harm):
    job = make_job(
        tmp_path, llama, LM | {"train.save_every": 2, "train.keep_last": 3}, train=TEXTS, validation=TEXTS[:1]
    )
    alone, run, seen = make_run(job), under("fsdp", job), []
    fit(alone)
    pair(partial(fit_until, 6), run)
    (run.folder.checkpoints / "step-00000006/state.json").unlink()  # Killed before all parts were there.
    harm(*run.folder.checkpoints.glob("step-00000004/optimizer/part-00001/*.safetensors"))
    fit(make_run(job.replace({"name": "fsdp"})), report=seen.append)
    assert "step 4 is damaged (optimizer/part-00001/" in seen[0].text
    assert trained_steps(seen)[0] == 3
    assert curve(run.folder) == pytest.approx(curve(alone.folder), rel=1e-4)
    assert not list(run.folder.checkpoints.glob("step-00000006/*/part-*"))


def share_gathered(run, world):
    """The largest share of the layers that was gathered whenever one had run."""
    shares, build = [], run.task.build_model

    def watched(*arguments):
        layers = (model := build(*arguments)).layers()
        total = sum(map(torch.numel, layers.parameters()))
        for layer in layers:
            layer.register_forward_hook(lambda *_: shares.append(sum(map(torch.numel, layers.parameters())) / total))
        return model

    run.task.build_model = watched
    fit(run, world)
    return max(shares)


@pytest.mark.slow
@pytest.mark.parametrize("asked", [None, "stage3_max_reuse_distance", "stage3_max_live_parameters"])
def test_zero3_gathers_a_few_layers_at_a_time_unless_asked_for_more(tmp_path, pair, asked):
    model = models.save_decoder(tmp_path / "deep", "llama", models.build_decoder_tokenizer(), num_hidden_layers=12)
    entries = {"stage3_param_persistence_threshold": 0} | ({asked: 10**9} if asked else {})
    job = make_job(tmp_path, model, LM | {"train.max_steps": 3}, train=TEXTS)
    run = under("zero3", job, {"scaling.deepspeed": {"zero_optimization": entries}})
    assert [share > 0.5 for share in pair(share_gathered, run)] == [bool(asked)] * 2


def fit_with_a_full_disk(run, world):
    with pytest.MonkeyPatch.context() as patch:
        if world.rank == 1:
            patch.setattr("os.fsync", lambda _: Path("/dev/full").write_text("x"))
        fit(run, world)


@pytest.mark.slow
@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs Linux")
def test_a_part_that_cannot_be_written_stops_every_worker(tmp_path, llama, pair):
    run = under("fsdp", make_job(tmp_path, llama, LM | {"train.max_steps": 2}, train=TEXTS))
    for rank in pair.start(fit_with_a_full_disk, run):
        with pytest.raises(TrainingError, match="its disk is full"):
            rank.result()
    assert Checkpoints(run.folder).steps() == []


def fit_into_small_files(run, world):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("raytrain.models.mapped._LARGEST_FILE", 20_000)
        patch.setattr(tensors, "_FILE_VALUES", 1000)
        patch.setattr(tensors, "_VALUES_AT_ONCE", 3000)
        fit_and_finish(run, world)


@pytest.mark.slow
@pytest.mark.parametrize("values", [{}, {"train.lora": {"rank": 2, "export": "adapter"}}], ids=str)
def test_a_large_export_is_written_in_several_files(tmp_path, llama, pair, values):
    job = make_job(
        tmp_path, models.save_in_bf16(llama, tmp_path / "half"), LM | values | {"train.max_steps": 3}, train=TEXTS
    )
    alone, run = make_run(job), under("zero3", job)
    fit_and_finish(alone)
    pair(fit_into_small_files, run)
    assert len(list(run.folder.model.glob("*.safetensors"))) > 2
    assert len(list(run.folder.checkpoints.glob("*/model/part-00000/*.safetensors"))) > bool(not values)
    ours, expected = (AutoModelForCausalLM.from_pretrained(each.folder.model) for each in (run, alone))
    # Two weights that differ by rounding may lie on either side of a step of bf16.
    torch.testing.assert_close(ours.state_dict(), expected.state_dict(), rtol=2**-7, atol=1e-4)
    assert ours.lm_head.weight is ours.model.embed_tokens.weight
    assert not list(run.folder.path.glob(".unfinished*"))


def test_a_lora_checkpoint_holds_only_what_trains(tmp_path, encoder):
    values = SHORT | {"task": "classification", "train.lora.rank": 2, "train.max_steps": 2}
    run = make_run(make_job(tmp_path, encoder(), values, train=sequences.ROWS["single"]))
    model = fit(run).strategy.model
    stored = StoredTensors(Checkpoints(run.folder).at(2), "model").all()
    pooler = {"bert.pooler.dense.weight", "bert.pooler.dense.bias"}  # Which the starting model might lack.
    assert stored.keys() - pooler == {name for name, each in model.named_parameters() if each.requires_grad}


def test_a_lora_run_refuses_another_starting_model(tmp_path, llama):
    base = Path(shutil.copytree(llama, tmp_path / "base"))
    job = make_job(tmp_path, str(base), LM | {"train.lora.rank": 2}, train=TEXTS, validation=TEXTS[:1])
    whole, run = finished(job), make_run(job.replace({"name": "broken"}))
    fit_until(4, run, ALONE)
    (base / "model.safetensors").rename(tmp_path / "kept")
    save_file({name: each + 0.1 for name, each in load_file(tmp_path / "kept").items()}, base / "model.safetensors")
    for use in (partial(fit, run), partial(raytrain.predict, Checkpoints(whole).path(10), TEXTS)):
        with pytest.raises(UserError, match=r"model\.name: .* no longer has the weights that this run began with"):
            use()
    (tmp_path / "kept").replace(base / "model.safetensors")
    fit(run)
    assert curve(run.folder) == curve(whole)


@pytest.mark.ray
def test_a_sharded_sweep_tests_its_winner_on_all_workers(tmp_path, llama, cluster):
    search = {"search": "grid", "scheduler": "none", "space": {"train.encoder_lr": {"grid": [1e-3]}}}
    values = LM | {"train.max_steps": 2, "tune": search, "scaling": {"strategy": "fsdp", "workers": 2}}
    job = make_job(tmp_path, llama, values, train=TEXTS, validation=TEXTS, test=TEXTS)
    result = raytrain.tune(job)
    assert result["test"]["loss"] == pytest.approx(result["validation"]["loss"], rel=1e-5)
    assert (tmp_path / "runs/run/model/README.md").exists()


def test_check_names_the_cheapest_strategy_that_fits(tmp_path, llama, monkeypatch):
    """The model has 6.5 billion parameters, and no file of weights."""
    folder = Path(shutil.copytree(llama, tmp_path / "large", ignore=shutil.ignore_patterns("*.safetensors")))
    size = {"hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32, "head_dim": 1024}
    write_json(folder / "config.json", read_json(folder / "config.json") | size)
    job = make_job(tmp_path, str(folder), LM | {"scaling.workers": 8}, train=TEXTS)

    def advice(gigabytes, values=None):
        monkeypatch.setattr("raytrain.commands.check.memory_in_container", lambda: 8 * gigabytes * 10**9)
        result = raytrain.check(job.replace(values or {}))
        return result["plan"], "\n".join(describe_check(result))

    plan, text = advice(400)
    needs = plan["memory"]["needed_bytes"]
    # Weights, gradients and two moments, and a copy of three of them for the checkpoint.
    assert needs["ddp"] == pytest.approx(7 * 4 * plan["parameters"], rel=0.02)
    assert needs["ddp"] > needs["zero1"] > needs["zero2"] > needs["zero3"] > needs["fsdp"] > needs["ddp"] / 8
    assert plan["memory"]["cheapest"] == "ddp"
    assert text.endswith("with scaling.strategy=ddp")
    assert "scaling.strategy=ddp fits too" in advice(400, {"scaling.strategy": "fsdp"})[1]
    assert "Warning: that does not fit. Set scaling.strategy=fsdp" in advice(40)[1]
    assert "Warning: no strategy fits" in advice(10)[1]
    with_lora = advice(10, {"train.lora.rank": 8})[0]
    assert with_lora["memory"]["cheapest"] == "fsdp"
    assert with_lora["disk_bytes"] < plan["disk_bytes"] / 10
