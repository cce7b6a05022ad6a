from random import Random

import pytest

from raytrain.tasks.extraction.scoring import compare_row, metric_names, metrics, surest_error
from raytrain.tasks.spans.comparison import count
from raytrain.tasks.spans.parse import parse_row
from tests.rigs.samples import KINDS, mood, row, span


def score(*cases):
    counted, kinds = [], set()
    for record, *answers in cases:
        questions = parse_row(record).questions
        counted.append(count(compare_row(questions, answers)))
        kinds |= {question.kind for question in questions}
    scores = metrics(sum(counted[1:], counted[0]), kinds)
    has_causes = kinds & {"relation", "structure"}
    assert set(scores) == {*metric_names(kinds), "per_label", *(["error_causes"] if has_causes else [])}
    for kind in has_causes:
        for verdict, counts in scores["error_causes"][kind].items():
            assert sum(counts.values()) == sum(each[verdict] for each in scores["per_label"][kind].values())
    return scores


def test_entities_count_as_distinct_lower_cased_mentions():
    found = {"person": [span("Nils", 9), span("NILS", 27), span("met", 5)], "city": [span("Oslo", 17)]}
    scores = score((KINDS["entities"][0], [found]), (KINDS["entities"][1], [{"city": [span("here", 8)]}]))
    assert (scores["entity_precision"], scores["entity_recall"]) == (2 / 4, 2 / 3)
    assert scores["entity_f1"] == pytest.approx(4 / 7)
    assert scores["entity_macro_f1"] == pytest.approx((1 / 2 + 2 / 3) / 2)
    assert scores["per_label"]["entity"]["city"] == {
        **{"f1": 2 / 3, "precision": 0.5, "recall": 1.0},
        **{"correct": 1, "spurious": 1, "missed": 0},
    }


def test_offsets_decide_where_the_gold_has_them():
    swapped = {"person": [span("July", 15)], "month": [span("July", 15)]}
    assert score((KINDS["offsets"][0], [swapped]))["entity_f1"] == 0.5
    partly_by_text = {"person": [span("Vera Silva", 0)], "city": [span("Lima", 28)]}
    assert score((KINDS["offsets"][1], [partly_by_text]))["entity_f1"] == 1


def test_no_answer_misses_everything():
    scores = score((KINDS["entities"][0], []))
    assert (scores["entity_f1"], scores["per_label"]["entity"]["person"]["missed"]) == (0, 2)


def test_a_relation_needs_both_ends_the_right_way_round():
    ravi, noor, firm = span("Ravi", 0), span("Noor", 9), span("Foxmere", 23)
    works_for = [{"head": ravi, "tail": firm}, {"head": ravi, "tail": firm}, {"head": firm, "tail": noor}]
    scores = score((KINDS["relations"][0], works_for, []))
    assert (scores["relation_precision"], scores["relation_recall"]) == (1 / 2, 1 / 3)


def test_a_value_in_the_wrong_instance_is_an_error():
    lamps = {"name": span("lamps", 4), "colours": [span("red", 13), span("blue", 21)], "price": None}
    safe = {"name": span("safe", 46), "colours": [span("grey", 54)], "price": span("40 euros", 30)}
    scores = score((KINDS["structures"][0], [safe, lamps]))
    assert scores["structure_f1"] == 5 / 6
    assert scores["per_label"]["structure"]["item.price"]["f1"] == 0


def test_accuracy_needs_the_whole_set_of_labels_and_kinds_are_averaged():
    both = row("a", classifications=[mood(["calm", "angry"])])
    scores = score((both, [("calm", 0.9)]), (both, [("angry", 0.9), ("calm", 0.9)]), (KINDS["entities"][0], []))
    assert (scores["accuracy"], scores["classification_f1"]) == (0.5, 6 / 7)
    assert scores["macro_f1"] == pytest.approx((1 + 2 / 3) / 2)
    assert scores["mean_f1"] == 3 / 7


def causes(kind, *cases):
    """The missed and the spurious items' causes, without those that have no item."""
    found = score(*cases)["error_causes"][kind]
    return tuple({cause: count for cause, count in found[side].items() if count} for side in ("missed", "spurious"))


def pair(head, tail):
    return {"head": head, "tail": tail}


STAFF = "Ravi and Noor work for Foxmere in Leeds, says Ravi."
RAVI, NOOR, FIRM, LEEDS, SAYS = (span(word, STAFF.index(word)) for word in ("Ravi", "Noor", "Foxmere", "Leeds", "says"))
LAST_RAVI = span("Ravi", 46)


def staff(entities_have_offsets, relations_have_offsets):
    """Its questions are the entities, works_for and owns, which the row has none of."""
    entities = [each if entities_have_offsets else each["text"] for each in (RAVI, NOOR, FIRM)]
    works_for = pair(RAVI, FIRM) if relations_have_offsets else pair("ravi", "Foxmere")
    return row(STAFF, entities={"name": entities}, relations=[{"works_for": works_for}, {"owns": pair("", "")}])


RELATION_ERRORS = {
    "none": ([], [pair(RAVI, FIRM)], [], {}, {}),
    "nothing found": ([], [], [], {"mention": 1}, {}),
    "one mention found": ([RAVI], [], [], {"mention": 1}, {}),
    "both found as entities": ([RAVI, FIRM], [], [], {"pair": 1}, {}),
    "both found in other relations": (
        [],
        [pair(NOOR, FIRM)],
        [pair(RAVI, SAYS)],
        {"pair": 1},
        {"pair": 1, "mention": 1},
    ),
    "reversed": ([], [pair(FIRM, RAVI)], [], {"pair": 1}, {"pair": 1}),
    "reversed under another type": ([], [], [pair(FIRM, RAVI)], {"pair": 1}, {"pair": 1}),
    "another type, given twice": ([], [], [pair(RAVI, FIRM)] * 2, {"type": 1}, {"type": 1}),
    "another type too": ([], [pair(RAVI, FIRM)], [pair(RAVI, FIRM)], {}, {"type": 1}),
    "another tail": ([LEEDS], [pair(RAVI, LEEDS)], [], {"mention": 1}, {"mention": 1}),
}


@pytest.mark.parametrize("offsets", [(True, True), (True, False), (False, True), (False, False)])
@pytest.mark.parametrize("case", RELATION_ERRORS)
def test_the_cause_of_a_relations_error(case, offsets):
    entities, works_for, owns, *expected = RELATION_ERRORS[case]
    assert causes("relation", (staff(*offsets), [{"name": entities}], works_for, owns)) == tuple(expected)


@pytest.mark.parametrize(
    ("offsets", "missed", "spurious"),
    [((True, True), "mention", "mention"), ((False, True), "mention", "pair"), ((True, False), "type", "type")],
)
def test_the_same_words_elsewhere_are_the_same_mention_only_to_gold_without_offsets(offsets, missed, spurious):
    assert causes("relation", (staff(*offsets), [], [], [pair(LAST_RAVI, FIRM)])) == ({missed: 1}, {spurious: 1})


def test_a_relation_of_three_roles_is_missed_with_a_cause():
    gold = row(STAFF, entities={"name": []}, relations=[{"hires": {"who": "Foxmere", "whom": "Noor", "in": "Leeds"}}])
    cases = [(gold, [{"name": names}], []) for names in ([FIRM, NOOR], [FIRM, NOOR, LEEDS])]
    assert causes("relation", *cases) == ({"mention": 1, "pair": 1}, {})


TRIPS = "Ada goes from Oslo to Rome, and Bo from Rome to Lima."
ADA, BO, OSLO, ROME, LIMA, GOES = (span(word, TRIPS.index(word)) for word in "Ada Bo Oslo Rome Lima goes".split())
LAST_ROME = span("Rome", 40)


def trip(*values):
    return dict(zip(("who", "from", "to"), values, strict=True))


FIRST, SECOND = trip(ADA, OSLO, ROME), trip(BO, LAST_ROME, LIMA)
STRUCTURE_ERRORS = {
    "none": ([SECOND, FIRST], [], {}, {}),
    "nothing found": ([], [], {"value": 6}, {}),
    "another value": ([trip(ADA, GOES, ROME), SECOND], [], {"value": 1}, {"value": 1}),
    "swapped fields": ([FIRST, trip(BO, LIMA, LAST_ROME)], [], {"field": 2}, {"field": 2}),
    "swapped instances": ([trip(BO, OSLO, ROME), trip(ADA, LAST_ROME, LIMA)], [], {"instance": 2}, {"instance": 2}),
    "split in two": ([trip(ADA, OSLO, None), trip(None, None, ROME), SECOND], [], {"instance": 1}, {"instance": 1}),
    "repeated": ([FIRST, SECOND, FIRST], [], {}, {"instance": 3}),
    "another instance's other field": (
        *([trip(ADA, None, ROME), trip(BO, LAST_ROME, OSLO)], []),
        *({"field": 1, "value": 1}, {"field": 1}),
    ),
    "another structure": ([trip(None, OSLO, ROME), SECOND], [{"name": ADA}], {"field": 1}, {"field": 1}),
}


@pytest.mark.parametrize("has_offsets", [True, False])
@pytest.mark.parametrize("case", STRUCTURE_ERRORS)
def test_the_cause_of_a_structures_error(case, has_offsets):
    trips, guests, *expected = STRUCTURE_ERRORS[case]
    gold = [{key: value if has_offsets else value["text"] for key, value in each.items()} for each in (FIRST, SECOND)]
    record = row(TRIPS, json_structures=[*({"trip": each} for each in gold), {"guest": {"name": ""}}])
    assert causes("structure", (record, trips, guests)) == tuple(expected)


def test_a_choice_can_be_in_the_wrong_instance_but_not_in_another_choices_field():
    small, tall, yes, no = ({"text": text} for text in ("small", "tall", "yes", "no"))
    drinks = [{"kind": span("coffee", 9), "size": small}, {"kind": span("juice", 30), "size": tall}]
    assert causes("structure", (KINDS["structures"][2], drinks, [{"name": span("Wen", 40)}])) == ({"instance": 2},) * 2
    order = {field: {"value": value, "choices": ["yes", "no"]} for field, value in (("paid", "yes"), ("sent", "no"))}
    case = (row("Paid.", json_structures=[{"order": order}]), [{"paid": no, "sent": yes}])
    assert causes("structure", case) == ({"value": 2}, {"value": 2})


def test_causes_add_up_to_the_errors_and_over_rows():
    random, spans = Random(0), [RAVI, NOOR, FIRM, LEEDS, LAST_RAVI]

    def found():
        return [pair(*random.choices(spans, k=2)) for _ in range(random.randrange(4))]

    def gold():
        instances = [{name: each} for name in "ab" for each in [*found(), pair(NOOR, LEEDS)]]
        return [
            {name: {role: random.choice([each, each["text"]]) for role, each in roles.items()}}
            for instance in instances
            for name, roles in instance.items()
        ]

    cases = [(row(STAFF, json_structures=gold(), relations=gold()), *(found() for _ in range(4))) for _ in range(100)]
    each = [score(case)["error_causes"] for case in cases]
    for kind, verdicts in score(*cases)["error_causes"].items():
        for verdict, counts in verdicts.items():
            assert all(0 < total == sum(own[kind][verdict][cause] for own in each) for cause, total in counts.items())


def surest(record, *answers):
    questions = parse_row(record).questions
    return surest_error(questions, answers, list(compare_row(questions, answers)))


@pytest.mark.parametrize("has_offsets", [True, False])
def test_a_relations_own_confidence_outranks_that_of_its_spans(has_offsets):
    record, firm = staff(has_offsets, has_offsets), FIRM | {"confidence": 0.9}
    right, wrong = pair(RAVI | {"confidence": 0.95}, firm), pair(NOOR | {"confidence": 0.7}, firm)
    assert surest(record, [], [right], []) is None
    assert surest(record, [], [right, wrong], []) == 0.7
    for own in (0.0, 0.6, 0.8):
        assert surest(record, [], [right | {"confidence": 0.99}, wrong | {"confidence": own}], []) == own


def test_other_errors_have_the_confidence_of_their_span_or_label():
    assert surest(KINDS["classifications"][0], [("calm", 0.6)]) == 0.6
    assert surest(staff(True, True), [{"name": [SAYS | {"confidence": 0.4}]}], [], []) == 0.4
    assert surest(KINDS["structures"][3], [{"name": span("order", 3) | {"confidence": 0.3}, "confidence": 0.9}]) == 0.3
