"""`extraction.relation_instances`: finding several relations of one type in a text."""

from random import Random

import pytest

from raytrain import Job
from raytrain.storage.files import write_text
from raytrain.tasks.extraction.span.collate import IGNORED, RIGHT_FOR_A_ROLE, WRONG
from tests.rigs.prompts import collate
from tests.rigs.ranks import begun, finished, fit, fit_and_finish, make_run
from tests.rigs.samples import KINDS, MIXED, SHORT, SPAN_HEADS, make_job, row, write_jsonl

KEY = "extraction.relation_instances"


def chosen(folder, model, values=None):
    data = {"train": write_jsonl(folder / "rows.jsonl", MIXED)}
    job = Job(storage=folder / "runs", model={"name": model}, data=data, train={"max_steps": 1})
    return make_run(job.replace(SPAN_HEADS | (values or {})))


def test_new_heads_look_for_three_and_a_published_checkpoint_trains_as_before(tmp_path, encoder, checkpoint):
    assert chosen(tmp_path, encoder()).job.extraction.relation_instances == 3
    assert chosen(tmp_path, encoder(), {KEY: 5}).job.extraction.relation_instances == 5
    assert chosen(tmp_path, checkpoint()).job.extraction.relation_instances == 1


def test_training_on_from_an_export_keeps_its_number(tmp_path, encoder):
    folder = finished(make_job(tmp_path, encoder(), {KEY: 4, "train.max_steps": 1}, train=MIXED))
    for model in (folder.path, folder.model):
        assert chosen(tmp_path, str(model), {"name": "next"}).job.extraction.relation_instances == 4


def test_a_run_that_was_stored_without_the_key_goes_on_with_one(tmp_path, encoder):
    fit(run := begun(chosen(tmp_path, encoder(), {KEY: 1}).job))
    write_text(run.folder.job, run.folder.job.read_text().replace("  relation_instances: 1\n", ""))
    assert "relation_instances" not in run.folder.job.read_text()
    resumed = chosen(tmp_path, encoder())
    assert resumed.job.extraction.relation_instances == 1
    assert resumed.folder.changes("train", resumed.job, resumed.digests) == {}


@pytest.mark.parametrize(("least", "counts"), [(1, [2, 1, 1]), (3, [3, 3, 3])])
def test_the_instances_that_a_text_lacks_have_only_wrong_spans(tmp_path, encoder, least, counts):
    values = {KEY: least, "extraction.drop_negative_spans": 0.0}
    inputs = collate(tmp_path, encoder(), KINDS["relations"][:1], values, training=True).inputs
    assert inputs.count_targets.tolist() == [each.instances for each in inputs.asked] == counts
    targets = inputs.span_targets.flatten(0, 1)
    spans = targets[(targets != IGNORED).any(1)]
    assert spans.shape[1] == 2 * sum(counts)
    assert (spans == RIGHT_FOR_A_ROLE).sum() == (spans != WRONG).sum() == 6


def test_entities_and_structures_keep_their_counts(tmp_path, encoder):
    records = [*KINDS["entities"], *KINDS["structures"]]
    one, three = (collate(tmp_path, encoder(), records, {KEY: least}, training=True).inputs for least in (1, 3))
    assert one.count_targets.tolist() == three.count_targets.tolist()


@pytest.mark.slow
def test_a_rare_second_relation_is_found(tmp_path, encoder):
    random = Random(0)

    def staff(people):
        names, firm = random.sample(["Ravi", "Noor", "Jill", "Kofi", "Mira"], people), random.choice(["Leeds", "Cork"])
        relations = [{"works_for": {"head": name, "tail": firm}} for name in names]
        return row(f"{' and '.join(names)} work for {firm}.", relations=relations)

    splits = {
        "train": [staff(1 + (n % 8 == 0)) for n in range(160)],
        "validation": [staff(n % 2 + 1) for n in range(40)],
    }
    values = SHORT | {"train.max_steps": 150, "train.batch_size": 16, "train.head_lr": 3e-3, "extraction.guided": True}
    job = make_job(tmp_path, encoder(), values | {KEY: 3, "train.eval_every": 150}, **splits)
    assert fit_and_finish(make_run(job))["validation"]["relation_f1"] > 0.95
