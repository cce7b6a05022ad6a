"""What a row is asked, in training and in evaluation."""

from random import Random

import pytest
import torch

from raytrain.job import Augment
from raytrain.tasks.extraction.collate import IGNORED, RIGHT_FOR_A_ROLE
from raytrain.tasks.extraction.parse import parse_row
from raytrain.tasks.extraction.questions import Augmenter, Schema, summarise
from raytrain.tasks.registry import create_task
from tests.samples import KINDS, MIXED, make_job, mood, row

ROWS = list(map(parse_row, MIXED))
LABELS = summarise(question for each in ROWS for question in each.questions)
RATES = [name for name in Augment.model_fields if name != "enabled"]
DESCRIBED = row("Mira", entities={"person": ["Mira"], "city": []}, entity_descriptions={"person": "a", "city": "b"})


def collate(folder, model, records, values=None, *, training, seed=0):
    task = create_task(make_job(folder, model, values))
    randoms = [Random(f"{seed}{record}") for record in records] if training else ()
    return task.collator({"questions": LABELS, "word_splitter": "whitespace"}, training=training).collate(
        list(map(parse_row, records)), randoms
    )


def varied(record, seed, **rates):
    return Augmenter(Augment(**dict.fromkeys(RATES, 0.0) | rates), Random(seed)).vary(parse_row(record).questions)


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


def test_training_varies_with_the_seed_alone(tmp_path, checkpoint):
    first, again, other = (
        collate(tmp_path, checkpoint(), MIXED, training=True, seed=seed).inputs for seed in (0, 0, 1)
    )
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
        values = {"model.max_length": plain.tokens, "extraction.augment.enabled": True}
        batch = collate(tmp_path, encoder(), [record], values, training=True, seed=seed)
        assert batch.tokens <= plain.tokens
        assert batch.inputs.word_counts[0] >= len(record["input"].split()) + 1


def test_fresh_heads_train_on_the_prompt_of_evaluation(tmp_path, encoder):
    record = KINDS["together"][0]
    record = row(record["input"], **{key: each for key, each in record["output"].items() if key != "json_structures"})
    record["output"]["json_structures"] = []
    trained, scored = (collate(tmp_path, encoder(), [record], training=each).inputs for each in (True, False))
    assert torch.equal(trained.packed.token_ids, scored.packed.token_ids)


def test_an_absent_type_is_one_instance_without_a_right_span(tmp_path, encoder):
    record = row("Mira.", entities={"person": ["Mira"]}, relations=[])
    inputs = collate(tmp_path, encoder(), [record], training=True).inputs
    assert inputs.count_targets.tolist() == [each.instances for each in inputs.asked] == [1] * 4
    assert (inputs.span_targets > 0).sum() == 1
    like_gliner2 = collate(tmp_path, encoder(), [record], {"extraction.like_gliner2": True}, training=True).inputs
    assert like_gliner2.count_targets.tolist() == [IGNORED]


def test_absent_types_past_the_limit_take_turns():
    schema, parsed = Schema(LABELS, unlisted_is_absent=True, absent_types=1), parse_row(KINDS["relations"][1])
    asked = {tuple(each.name for each in schema.for_training(parsed, Random(seed))) for seed in range(20)}
    assert asked == {("works_for", "left"), ("based_in", "left")}


def test_the_order_of_instances_in_the_file_does_not_matter(tmp_path, encoder):
    record, values = KINDS["relations"][0], {"extraction.drop_negative_spans": 0.0}
    turned = row(record["input"], relations=record["output"]["relations"][::-1])
    first, second = (collate(tmp_path, encoder(), [each], values, training=True).inputs for each in (record, turned))
    assert torch.equal(first.span_targets, second.span_targets)
    assert (first.span_targets == RIGHT_FOR_A_ROLE).sum() == 6


@pytest.mark.parametrize("counting_layer", ["count_lstm", "count_lstm_moe", "count_lstm_v2"])
def test_fresh_heads_start_out_finding_nothing(tmp_path, encoder, counting_layer):
    task = create_task(make_job(tmp_path, encoder(), {"extraction.counting_layer": counting_layer}))
    inputs = collate(tmp_path, encoder(), MIXED, training=False).inputs
    medians = []
    for seed in range(16):  # On so small and random an encoder, one seed's logits stray by about 3.
        torch.manual_seed(seed)
        model = task.build_model({"questions": LABELS, "word_splitter": "whitespace"})
        with torch.no_grad():
            medians.append(model(inputs, predict=True).span_logits.median().item())
    assert sum(medians) / len(medians) == pytest.approx(-6, abs=2)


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
