"""What a row is asked, in training and in evaluation."""

from random import Random

import pytest
import torch

from raytrain.job import Augment
from raytrain.tasks._registry import create_task
from raytrain.tasks.extraction._augment import Augmenter
from raytrain.tasks.extraction._collate import IGNORED
from raytrain.tasks.extraction._parse import parse_row
from raytrain.tasks.extraction._schema import Schema, summarise
from tests.samples import KINDS, MIXED, make_job, mood, row

ROWS = list(map(parse_row, MIXED))
LABELS = summarise(question for each in ROWS for question in each.questions)
SCHEMA = Schema(LABELS, unlisted_is_absent=True)
RATES = [name for name in Augment.model_fields if name != "enabled"]
DESCRIBED = row("Mira", entities={"person": ["Mira"], "city": []}, entity_descriptions={"person": "a", "city": "b"})


def collate(folder, model, records, values=None, *, training, seed=0):
    task = create_task(make_job(folder, model, values))
    randoms = [Random(f"{seed}{record}") for record in records] if training else ()
    return task.collator({"questions": LABELS, "word_splitter": "whitespace"}, training=training).collate(
        list(map(parse_row, records)), randoms
    )


def varied(record, seed, **rates):
    parsed = parse_row(record)
    augmenter = Augmenter(Augment(**dict.fromkeys(RATES, 0.0) | rates), SCHEMA, Random(seed))
    return augmenter.vary(parsed.questions, parsed.labelled)


def test_the_evaluation_prompt_does_not_depend_on_the_answer(tmp_path, encoder):
    text = KINDS["together"][0]["input"]
    answers = [
        KINDS["together"][0]["output"],
        {"classifications": [mood(["calm", "angry"])]},
        {
            "classifications": [mood("calm")],
            "entities": {"city": ["Kofi"]},
            "entity_descriptions": {"city": "x"},
        },
    ]
    batches = [collate(tmp_path, encoder(), [row(text, **answer)], training=False) for answer in answers]
    assert len({tuple(batch.inputs.packed.token_ids.tolist()) for batch in batches}) == 1
    asked = {question.name for question in batches[1].references[0].whole.questions}
    assert asked == {"item", "drink", "guest", "entities", "works_for", "based_in", "left", "mood"}
    assert all(batch.references[0].whole.questions[-1].multi_label for batch in batches)


def test_training_varies_with_the_seed_alone(tmp_path, encoder):
    first, again, other = (collate(tmp_path, encoder(), MIXED, training=True, seed=seed).inputs for seed in (0, 0, 1))
    assert torch.equal(first.packed.token_ids, again.packed.token_ids)
    assert torch.equal(first.span_targets, again.span_targets)
    assert not torch.equal(first.packed.token_ids, other.packed.token_ids)


@pytest.mark.parametrize("rate", RATES)
def test_each_probability_has_an_effect(rate):
    base = {"drop_labels": 1.0} if rate == "keep_true_label" else {}
    cases = [(record, seed) for record in [*MIXED, DESCRIBED] for seed in range(5)]
    assert any(varied(*case, **base) != varied(*case, **base | {rate: 0.9}) for case in cases)


def test_renaming_keeps_the_answers_and_always_explains_the_names():
    everything = {
        "rename_fields": 1.0,
        "rename_labels": 1.0,
        "rename_entity_types": 1.0,
        "hide_descriptions": 1.0,
    }
    structure, entities, _, classification = varied(KINDS["together"][0], 0, **everything)
    assert structure.descriptions == {"field 1": "kind", "field 2": "size"}
    assert [values[0].text for values in structure.instances[0].values()] == ["kettle", "small"]
    assert list(structure.choices) == ["field 2"]
    assert classification.descriptions[classification.true_labels[0]] == "very glad"
    assert entities.fields == ["person", "company"], "nothing would tell them apart"
    assert varied(DESCRIBED, 0, **everything)[0].descriptions == {"entity 1": "a", "entity 2": "b"}


def test_a_row_never_loses_all_its_questions():
    assert varied(MIXED[0], 0, drop_entities=1.0) == ROWS[0].questions


def test_augmentation_cuts_no_more_text_than_was_reported(tmp_path, encoder):
    record = KINDS["together"][0]
    plain = collate(tmp_path, encoder(), [record], {"extraction.augment.enabled": False}, training=True)
    for seed in range(20):
        batch = collate(tmp_path, encoder(), [record], {"model.max_length": plain.tokens}, training=True, seed=seed)
        assert batch.tokens <= plain.tokens
        assert batch.inputs.word_counts[0] >= len(record["input"].split()) + 1


def test_counts_are_trained_for_entities_and_absent_types(tmp_path, encoder):
    record = row("Mira.", entities={"person": ["Mira"]}, relations=[])
    values = {"extraction.augment.drop_relation": 0.0, "extraction.augment.shuffle_tasks": 0.0}
    assert collate(tmp_path, encoder(), [record], values, training=True).inputs.count_targets.tolist() == [
        1,
        0,
    ]


def test_only_negative_spans_are_dropped(tmp_path, encoder):
    whole, thinned = (
        collate(
            tmp_path,
            encoder(),
            MIXED,
            {"extraction.drop_negative_spans": share, "extraction.augment.enabled": False},
            training=True,
        ).inputs.span_targets
        for share in (0.0, 0.25)
    )
    assert torch.equal(whole == 1, thinned == 1)
    assert (thinned[whole == 0] == IGNORED).float().mean().item() == pytest.approx(0.25, abs=0.03)
