"""The step as a GPU sees it. The meta device takes the same branches as CUDA, and cannot be read from."""

import pytest
import torch
from hypothesis import given, strategies

from raytrain.models import kernels
from raytrain.models.cuda_graphs import fill_up
from raytrain.models.kernels import dropout
from raytrain.models.pretrained import read_config
from raytrain.tasks.registry import create_task
from tests.rigs.models import FAMILIES
from tests.rigs.operators import CountedCalls, operator_calls
from tests.rigs.samples import MIXED, make_job


@pytest.mark.parametrize(
    ("family", "counting_layer"),
    [
        *((family, "count_lstm") for family in FAMILIES if family != "mpnet"),
        ("bert", "count_lstm_moe"),
        ("bert", "count_lstm_v2"),
    ],
)
def test_operator_calls_do_not_grow_with_the_rows(tmp_path, checkpoint, family, counting_layer):
    job = make_job(tmp_path, checkpoint(family, counting_layer=counting_layer))
    few, many = (operator_calls(job, MIXED * copies, "meta") for copies in (1, 4))
    assert few == many
    assert "aten._local_scalar_dense.default" not in few


def test_the_count_would_show_a_loop_over_rows(tmp_path, checkpoint):
    job = make_job(tmp_path, checkpoint())
    few, many = (operator_calls(job, MIXED * copies, "cpu").total() for copies in (1, 4))
    assert many > 1.5 * few


@pytest.mark.parametrize("family", ["bert", "roberta", "xlm-roberta", "distilbert", "modernbert", "deberta-v2"])
def test_no_linear_layer_sees_padding(tmp_path, checkpoint, family):
    task = create_task(make_job(tmp_path, checkpoint(family)))
    rows = list(map(task.parse, MIXED))
    labels = task.merge_labels([task.gather_labels(rows)])
    batch = task.collator(labels, training=False).collate(rows)
    model = task.build_model(labels)
    seen = []
    for name, module in model.encoder.named_modules():
        if isinstance(module, torch.nn.Linear) and not name.endswith(("query_proj", "key_proj")):  # And distances.
            module.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].shape[:-1].numel()))
    model(batch.inputs)
    assert max(seen) == batch.tokens
    assert batch.padding == 0


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_dropout_drops_its_share_keeps_the_mean_and_follows_the_seed(rate):
    ones = torch.ones(999, 1001)
    torch.manual_seed(1)
    first, second = dropout(ones, rate), dropout(ones, rate)
    torch.manual_seed(1)
    assert torch.equal(dropout(ones, rate), first)
    assert not torch.equal(first, second)
    assert (first == 0).float().mean().item() == pytest.approx(rate, abs=0.003)
    assert first.mean().item() == pytest.approx(1, abs=0.005)


def test_a_mask_does_not_depend_on_the_masks_before_it(monkeypatch):
    """A resumed run has not seen the large batch that an unbroken one has."""
    monkeypatch.setattr(kernels, "_mask_streams", {})
    masks = []
    for before in (1, 5 * 10**6):
        dropout(torch.ones(before), 0.1)
        torch.manual_seed(1)
        masks.append(dropout(torch.ones(40, 384), 0.1))
    assert torch.equal(*masks)


def test_units_are_dropped_independently_from_step_to_step():
    torch.manual_seed(0)
    dropped = torch.stack([dropout(torch.ones(64), 0.25) == 0 for _ in range(5000)]).float()
    assert dropped.mean(0).tolist() == pytest.approx([0.25] * 64, abs=0.03)
    with_the_step_before = torch.cat([dropped[1:], dropped[:-1]], 1)
    assert (with_the_step_before.T.corrcoef() - torch.eye(128)).abs().max() < 0.07


@given(strategies.lists(strategies.integers(1, 700), min_size=1, max_size=80))
def test_a_micro_batch_fills_the_shape_of_its_cuda_graph_exactly(lengths):
    shape, filled = fill_up(lengths)
    assert filled[: len(lengths)] == lengths
    assert (sum(filled), len(filled)) == (shape.tokens, shape.rows)
    assert 1 <= min(filled) <= max(filled) <= shape.longest
    assert shape.tokens <= 1.25 * (sum(lengths) + shape.rows) + 128


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
@pytest.mark.parametrize("shape", [(64,), (1031,), (3, 37)])
@pytest.mark.parametrize("part", [lambda weight: weight[:, :256], lambda weight: weight[:256].T], ids=["cut", "turned"])
def test_onednn_gives_torchs_products_and_gradients(monkeypatch, shape, part):
    monkeypatch.setattr(kernels, "onednn_is_faster", lambda: True)
    inputs = [torch.randn(size, requires_grad=True) for size in ((*shape, 256), (300, 300), (300,))]
    gradient, results = torch.randn(*shape, 300), []
    for product in (torch.nn.functional.linear, kernels.linear):
        with CountedCalls() as counted:
            output = product(inputs[0], part(inputs[1]), inputs[2]).mul_(2)
            results.append([output, *torch.autograd.grad(output, inputs, gradient)])
    assert counted.calls["mkldnn._linear_pointwise.default"] == 3
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-3)


def test_half_precision_products_on_a_cpu_come_in_few_sizes(monkeypatch):
    weight, sizes, product = torch.randn(256, 256), set(), torch.nn.functional.linear
    monkeypatch.setattr(kernels.functional, "linear", lambda *given: (sizes.add(len(given[0])), product(*given))[1])
    for tokens in range(257, 513, 5):
        values = torch.randn(tokens, 256, requires_grad=True)
        with torch.autocast("cpu", torch.bfloat16):
            output = kernels.linear(values, weight)
        torch.testing.assert_close(output.float(), product(values, weight), rtol=0.02, atol=0.3)
        output.sum().backward()
        torch.testing.assert_close(values.grad, weight.sum(0).expand_as(values), rtol=0.02, atol=0.3)
    assert sizes == {320, 384, 448, 512}


@pytest.mark.parametrize("settings", [None, {}, {"architecture": "boundary"}], ids=["fresh", "span", "boundary"])
def test_building_loading_and_exporting_a_model_print_nothing(tmp_path, encoder, checkpoint, capfd, settings):
    task = create_task(make_job(tmp_path, encoder() if settings is None else checkpoint(**settings)))
    labels = task.merge_labels([task.gather_labels(map(task.parse, MIXED))])
    capfd.readouterr()
    task.meta_model(labels)
    task.export(task.build_model(labels).state_dict(), labels, tmp_path / "export")
    task.build_model(labels, tmp_path / "export")
    assert capfd.readouterr().out == ""
    assert read_config(str(tmp_path / "export"))["architectures"] == ["BoundaryExtractor" if settings else "GLiNER2"]
