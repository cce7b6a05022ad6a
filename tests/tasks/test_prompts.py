"""What a row is asked, in training and in evaluation."""

from random import Random

import pytest
import torch

from raytrain.job import Augment
from raytrain.tasks.extraction.augment import Augmenter
from raytrain.tasks.extraction.schema import Schema
from raytrain.tasks.extraction.span.collate import IGNORED, RIGHT, RIGHT_FOR_A_ROLE, WRONG
from raytrain.tasks.registry import create_task
from raytrain.tasks.spans.parse import parse_row
from tests.rigs.prompts import LABELS, ROWS, collate
from tests.rigs.samples import KINDS, MIXED, make_job, mood, row

RATES = [name for name in Augment.model_fields if name != "enabled"]
EFFECTS = {
    "shuffle_tasks": "questions shuffled",
    "hide_descriptions": "descriptions hidden",
    "hide_examples": "examples hidden",
    "drop_entities": "entity dropped",
    "drop_entity_type": "entity fields dropped",
    "shuffle_entity_types": "entity fields shuffled",
    "rename_entity_types": "entity fields renamed",
    "drop_structure": "structure dropped",
    "drop_field": "structure fields dropped",
    "shuffle_fields": "structure fields shuffled",
    "shuffle_choices": "choices shuffled",
    "rename_fields": "structure fields renamed",
    "drop_relation": "relation dropped",
    "swap_head_tail": "relation fields shuffled",
    "drop_classification": "classification dropped",
    "drop_labels": "classification fields dropped",
    "shuffle_labels": "classification fields shuffled",
    "rename_labels": "classification fields renamed",
}
DESCRIBED = row("Mira", entities={"person": ["Mira"], "city": []}, entity_descriptions={"person": "a", "city": "b"})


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
    assert len({tuple(batch.inputs.prompts.packed.token_ids.tolist()) for batch in batches}) == 1
    asked = {question.name for question in batches[1].references[0].whole.questions}
    assert asked == {"item", "drink", "guest", "entities", "works_for", "based_in", "left", "mood"}
    assert all(batch.references[0].whole.questions[-1].multi_label for batch in batches)


def test_training_varies_with_the_seed_alone(tmp_path, checkpoint):
    first, again, other = (
        collate(tmp_path, checkpoint(), MIXED, training=True, seed=seed).inputs for seed in (0, 0, 1)
    )
    assert torch.equal(first.prompts.packed.token_ids, again.prompts.packed.token_ids)
    assert torch.equal(first.span_targets, again.span_targets)
    assert not torch.equal(first.prompts.packed.token_ids, other.prompts.packed.token_ids)


def changes(record, seed, **rates):
    """What augmentation did to a row's questions, in the words of `EFFECTS`."""
    before = {question.key: question for question in parse_row(record).questions}
    after = {question.key: question for question in varied(record, seed, **rates)}
    found = {f"{kind} dropped" for kind, _ in before.keys() - after.keys()}
    if list(after) != [key for key in before if key in after]:
        found.add("questions shuffled")
    for key, new in after.items():
        old, kind = before[key], new.kind
        if set(new.fields) - set(old.fields):
            found.add(f"{kind} fields renamed")
            continue
        happened = {
            f"{kind} fields dropped": set(new.fields) < set(old.fields),
            f"{kind} fields shuffled": new.fields != [field for field in old.fields if field in new.fields],
            "choices shuffled": any(choices != old.choices[field] for field, choices in new.choices.items()),
            "descriptions hidden": old.descriptions and not new.descriptions,
            "examples hidden": old.examples and not new.examples,
        }
        found |= {change for change, did in happened.items() if did}
    return found


@pytest.mark.parametrize("rate", [rate for rate in RATES if rate != "keep_true_label"])
def test_each_probability_has_its_own_effect_and_no_other(rate):
    found = [changes(record, seed, **{rate: 0.9}) for record in [*MIXED, DESCRIBED] for seed in range(5)]
    emptied = {"drop_entity_type": {"entity dropped"}, "drop_field": {"structure dropped"}}.get(rate, set())
    assert set().union(*found) - emptied == {EFFECTS[rate]}


def test_the_true_label_can_be_kept_from_being_dropped():
    for rate, expected in [(0.0, {True, False}), (1.0, {True})]:
        asked = [varied(KINDS["classifications"][0], seed, drop_labels=1.0, keep_true_label=rate) for seed in range(20)]
        assert {"very glad" in question.fields for [question] in asked} == expected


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
    record = row("Mira met Nils in Oslo. " * 8, entities={"person": ["Mira"]}, classifications=[mood("calm")])
    lengthening = {"extraction.augment": dict.fromkeys(RATES, 0.0) | {"enabled": True, "rename_labels": 1.0}}
    plain = collate(tmp_path, encoder(), [record], training=True)
    assert collate(tmp_path, encoder(), [record], lengthening, training=True).tokens > plain.tokens
    tight = collate(tmp_path, encoder(), [record], lengthening | {"model.max_length": plain.tokens}, training=True)
    assert tight.tokens <= plain.tokens
    assert tight.inputs.prompts.word_counts == plain.inputs.prompts.word_counts


def test_fresh_heads_train_on_the_prompt_of_evaluation(tmp_path, encoder):
    record = KINDS["together"][0]
    record = row(record["input"], **{key: each for key, each in record["output"].items() if key != "json_structures"})
    record["output"]["json_structures"] = []
    trained, scored = (collate(tmp_path, encoder(), [record], training=each).inputs for each in (True, False))
    assert torch.equal(trained.prompts.packed.token_ids, scored.prompts.packed.token_ids)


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
    assert {RIGHT, RIGHT_FOR_A_ROLE} <= set(whole.unique().tolist())
    assert torch.equal(whole[whole != WRONG], thinned[whole != WRONG])
    assert (thinned[whole == WRONG] == IGNORED).float().mean().item() == pytest.approx(0.25, abs=0.03)
