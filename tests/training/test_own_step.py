"""A task with a loss over the whole batch, a frozen model and scores over all rows. All of it is in this file."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn import functional

import raytrain
from raytrain import TrainingError
from raytrain.tasks import Batch, Collator, Counts, Measure, Outcome, Task, TaskModel
from tests.rigs.ranks import Ranks, curve, finished, fit, fit_and_finish, make_run
from tests.rigs.samples import MIXED, make_job

ROWS = [{"text": each["input"], "topic": index % 4} for index, each in enumerate(MIXED)]


def halves(texts):
    """[rows, 2, 256]: how often each byte occurs in each half of a text."""
    parts = [(text[: len(text) // 2], text[len(text) // 2 :]) for text in texts]
    return torch.stack([torch.stack([torch.tensor([*half]).bincount(minlength=256) for half in own]) for own in parts])


class HalvesCollator(Collator):
    def measure(self, row):
        return Measure(tokens=len(row[0]))

    def collate(self, rows, randoms=()):
        counts = halves([text for text, _ in rows])
        return Batch(counts.float(), len(rows), len(rows), int(counts.sum()), references=rows)


class Embedder(TaskModel):
    def __init__(self):
        super().__init__()
        self.encoder = nn.ModuleList([nn.Linear(256, 16), nn.Linear(16, 16)])
        self.classifier = nn.Linear(16, 8)

    def forward(self, states):
        for layer in self.encoder:
            states = layer(states).tanh()
        return self.classifier(states)


def loss_of(own, seconds, first_row, start):
    """Each first half must pick its second half among those of the whole batch, and stay near where it started."""
    picked = functional.cross_entropy(own[:, 0] @ seconds.T, first_row + torch.arange(len(own)), reduction="sum")
    return picked + 0.1 * (own - start).square().sum()


class Matching(Task):
    """It keeps the activations of all micro-batches, for one backward pass."""

    def step(self, batches, step):
        embedded = torch.cat([step.forward(batch)[: batch.rows] for batch in batches])
        step.backward(loss := self.loss(embedded, batches, step))
        return loss

    def loss(self, embedded, batches, step):
        start = torch.cat([step.frozen(batch)[: batch.rows] for batch in batches])
        seconds, own = step.gather(embedded[:, 1])
        return loss_of(embedded, seconds, own.start, start) / step.loss_units

    def parse(self, record):
        return record["text"].encode(), record["topic"]

    def collator(self, labels, *, training):
        return HalvesCollator()

    def build_model(self, labels, export=None):
        model = Embedder()
        if export:
            model.load_state_dict(load_file(export / "model.safetensors"))
        return model

    def evaluate(self, model, batch):
        embedded = model(batch.inputs)
        rows = zip(batch.references, embedded.tolist(), strict=True)
        outcomes = [Outcome(text.decode(), None, Counts(), value=own, group=topic) for (text, topic), own in rows]
        return (embedded[:, 0] - embedded[:, 1]).square().sum(), outcomes

    def metric_names(self, labels):
        return ["matched", "largest_group"]

    def metrics(self, counts, labels):
        return {}

    def group_metrics(self, groups, labels):
        """`matched` is the share of first halves that find their second half within their topic."""
        found = [(each[:, 0] @ each[:, 1].T).argmax(1) == torch.arange(len(each)) for each in map(torch.tensor, groups)]
        return {"matched": torch.cat(found).float().mean().item(), "largest_group": float(max(map(len, groups)))}

    def export(self, weights, labels, folder):
        folder.mkdir()
        save_file(dict(weights), folder / "model.safetensors")


class MatchingInTwoPasses(Matching):
    """It keeps those of one micro-batch at a time."""

    def step(self, batches, step):
        with torch.no_grad():
            parts = [step.forward(batch)[: batch.rows] for batch in batches]
        loss = self.loss(torch.cat([part.requires_grad_() for part in parts]), batches, step)
        for batch, gradient in zip(batches, torch.autograd.grad(loss, parts), strict=True):
            step.backward((step.forward(batch)[: batch.rows] * gradient).sum())
        return loss


class Backwards(Matching):
    def step(self, batches, step):
        for batch in reversed(batches):
            step.backward(loss := step.forward(batch).sum())
        return loss


@pytest.fixture(scope="module")
def three():
    with Ranks(3) as ranks:
        yield ranks


def job_for(folder, task, values=None):
    """An epoch's last step has one row, so two of three workers have none."""
    train = {"batch_size": 7, "max_steps": 4, "log_every": 1, "encoder_lr": 0.01, "head_lr": 0.01, "warmup": 0.0}
    values = {"task": f"{__name__}:{task.__name__}", "train": train | {"clip_norm": None}, **(values or {})}
    return make_job(folder, "none", values, train=ROWS, test=ROWS)


@pytest.fixture(scope="module")
def by_hand(tmp_path_factory):
    """The loss and the gradient's norm at each step of a plain loop over whole batches."""
    run = make_run(job_for(tmp_path_factory.mktemp("plain"), Matching))
    model, start = ((torch.manual_seed(0), Embedder())[1] for _ in range(2))
    weights, biases = ([each for each in model.parameters() if each.ndim == ndim] for ndim in (2, 1))
    optimizer, figures = torch.optim.AdamW([{"params": weights}, {"params": biases, "weight_decay": 0}]), []
    for step in range(1, 5):
        counts = halves([ROWS[row]["text"].encode() for row in run.plan.rows_of(step)]).float()
        loss = loss_of(embedded := model(counts), embedded[:, 1], 0, start(counts).detach()) / len(counts)
        optimizer.zero_grad()
        loss.backward()
        figures += [step, loss.item(), nn.utils.get_total_norm([each.grad for each in model.parameters()]).item()]
        for group in optimizer.param_groups:
            group["lr"] = run.learning_rates(step)["encoder"]
        optimizer.step()
    return pytest.approx(figures, rel=1e-4, abs=1e-6)


@pytest.mark.parametrize("task", [Matching, MatchingInTwoPasses])
@pytest.mark.parametrize("max_tokens", [1, 100, 10_000])
def test_one_worker_gives_the_curve_of_a_plain_loop(tmp_path, by_hand, task, max_tokens):
    fit(run := make_run(job_for(tmp_path, task, {"train.max_tokens": max_tokens})))
    assert curve(run.folder) == by_hand


@pytest.mark.slow
@pytest.mark.parametrize(
    ("strategy", "task"),
    [*((each, Matching) for each in ("ddp", "zero1", "zero2", "zero3", "fsdp")), ("zero2", MatchingInTwoPasses)],
)
def test_three_workers_give_it_too_and_the_same_scores(tmp_path, three, by_hand, task, strategy):
    alone = fit_and_finish(make_run(job_for(tmp_path, task)))["test"]
    sharded = {"zero_optimization": {"stage3_param_persistence_threshold": 0}} if "zero" in strategy else None
    for max_tokens in (1, 10_000):
        values = {"name": str(max_tokens), "scaling": {"strategy": strategy, "deepspeed": sharded}}
        run = make_run(job_for(tmp_path, task, values | {"train.max_tokens": max_tokens}))
        assert three(fit_and_finish, run)[0]["test"] == pytest.approx(alone, rel=1e-3)
        assert curve(run.folder) == by_hand


def test_a_step_that_would_not_exchange_its_gradients_is_refused(tmp_path):
    with pytest.raises(TrainingError, match="follows its last micro-batch"):
        fit(make_run(job_for(tmp_path, Backwards, {"train.max_tokens": 1})))


def test_scores_over_groups_have_intervals_and_can_be_compared(tmp_path):
    job = job_for(tmp_path, Matching)
    short, long = finished(job), finished(job.replace({"name": "long", "train.max_steps": 60}))
    before, after = (each.read_result()["test"]["matched"] for each in (short, long))
    found = raytrain.evaluate(short.path)
    assert found["intervals"]["matched"][0] < found["matched"] == before < found["intervals"]["matched"][1]
    assert found["intervals"]["largest_group"] == [4, 4]  # Drawn row by row, a group would grow or shrink.
    change = raytrain.compare(short.path, long.path)["paired"][0]["metrics"][0]
    assert (change["before"], change["after"]) == (before, after)
    assert 0 <= change["interval"][0] < after - before < change["interval"][1]
