"""Token classification, against transformers' own forward pass and pipeline."""

import json
import re
import unicodedata

import pytest
import torch
from transformers import AutoModelForTokenClassification, AutoTokenizer, pipeline

import raytrain
from raytrain import Job, UserError
from raytrain.storage.files import read_json
from raytrain.tasks import Counts
from raytrain.tasks.outcome import total
from raytrain.tasks.tagging.tokens import windows_of
from raytrain.training.batches import local_loader
from tests.rigs.models import FAMILIES
from tests.rigs.ranks import ALONE, finished, fit_and_finish, make_run
from tests.rigs.samples import SHORT, command, example_rows, make_job, read_jsonl, row, span, write_jsonl
from tests.rigs.stored_rows import answers, parsed, read

TAGGING = {"task": "token_classification"}
ROWS = example_rows("train", 200)
WORDS, TAGS = ["Greta", "Holm", "left", "St.", "Ives", "."], ["B-person", "I-person", "O", "B-city", "I-city", "O"]
TEXT, SPANS = " ".join(WORDS), [[0, 10, "person"], [16, 24, "city"]]


def run_for(folder, model, values=None, **splits):
    return make_run(make_job(folder, model, SHORT | TAGGING | (values or {}), **{"train": ROWS[:12], **splits}))


@pytest.fixture(scope="module")
def trained(tmp_path_factory, encoder):
    values = TAGGING | {"train.epochs": 10, "train.batch_size": 16, "train.encoder_lr": 5e-3, "train.head_lr": 1e-2}
    return finished(make_job(tmp_path_factory.mktemp("tagger"), encoder(), values, train=ROWS, test=ROWS[:40]))


def spans_of(prediction):
    return sorted((each["start"], each["end"], label) for label, own in prediction["entities"].items() for each in own)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_loss_and_gradients_are_those_of_transformers(tmp_path, encoder, family):
    run = run_for(tmp_path, encoder(family), {"model.dropout": 0.0, "train.batch_size": 12})
    ours = run.task.build_model(run.labels).train()
    run.task.export(ours.state_dict(), run.labels, run.folder.model)
    theirs = AutoModelForTokenClassification.from_pretrained(run.folder.model)
    encoded = AutoTokenizer.from_pretrained(run.folder.model)(
        [each["input"] for each in ROWS[:12]], padding=True, return_token_type_ids=False, return_tensors="pt"
    )
    labels = torch.full_like(encoded["input_ids"], -100)
    for index, record in enumerate(ROWS[:12]):
        labels[index, 1 : encoded["attention_mask"][index].sum()] = theirs.config.label2id["O"]
        for name, mentions in record["output"]["entities"].items():
            for mention in mentions:
                start = record["input"].index(mention)
                first, last = (encoded.char_to_token(index, each) for each in (start, start + len(mention) - 1))
                labels[index, first : last + 1] = theirs.config.label2id[f"I-{name}"]
                labels[index, first] = theirs.config.label2id[f"B-{name}"]

    [batches] = local_loader(run, ALONE)(range(1, 2))
    loss = sum(ours(batch.inputs) for batch in batches) / sum(batch.loss_units for batch in batches)
    expected = theirs(**encoded, labels=labels).loss
    (loss + expected).backward()
    assert loss.item() == pytest.approx(expected.item(), rel=1e-4)
    gradients = [{name: each.grad for name, each in model.named_parameters()} for model in (ours, theirs)]
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-5)


LAYOUTS = {
    "gliner2.jsonl": row(TEXT, entities={"person": ["Greta Holm"], "city": ["St. Ives"]}),
    "spans.jsonl": {"text": TEXT, "spans": SPANS},
    "tags.jsonl": {"tokens": WORDS, "tags": TAGS},
    "numbers.jsonl": {"tokens": WORDS, "ner_tags": [1, 2, 0, 3, 4, 0]},
    "gliner.jsonl": {"tokenized_text": WORDS, "ner": [[0, 1, "person"], [3, 4, "city"]]},
    "studio.jsonl": {
        "data": {"text": TEXT},
        "annotations": [{"result": [{"value": {"start": a, "end": b, "labels": [name]}} for a, b, name in SPANS]}],
    },
    "table.csv": f'text,spans\n{TEXT},"{json.dumps(SPANS).replace(chr(34), chr(34) * 2)}"\n',
    "conll.txt": "".join(f"{word} {tag}\n" for word, tag in zip(WORDS, TAGS, strict=True)),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_it_reads_the_layouts_of_extraction(tmp_path, encoder, name):
    content = LAYOUTS[name] if isinstance(LAYOUTS[name], str) else json.dumps(LAYOUTS[name])
    values = TAGGING | {"extraction.tags": ["O", "B-person", "I-person", "B-city", "I-city"]}
    assert answers(read(tmp_path, encoder(), name, content, values)) == [(TEXT, "person: Greta Holm; city: St. Ives")]


def test_init_writes_a_job_that_reads_the_file(tmp_path):
    write_jsonl(tmp_path / "rows.jsonl", [{"body": TEXT, "marks": SPANS}] * 3)
    command("init", tmp_path / "rows.jsonl", "task=token_classification", "-o", tmp_path / "job.yaml")
    job = Job.load(tmp_path / "job.yaml")
    assert (job.task, job.data.fields.text, job.data.fields.label) == ("token_classification", "body", "marks")
    assert "gliner2" not in job.model.name


def test_a_mention_stands_for_each_place_where_it_is_a_word_as_spelled(tmp_path, encoder):
    record = row(
        "US troops told us of the US Navy, USB and Oslo", entities={"land": ["US", "oslo"], "org": ["US Navy"]}
    )
    [text] = parsed(run_for(tmp_path, encoder(), train=[record]))
    assert text.entities == [(0, 2, "land"), (25, 32, "org"), (42, 46, "land")]


def test_labels_that_tags_cannot_express_are_counted(tmp_path, encoder):
    rows = [
        row("Bank of Oslo", entities={"company": ["Bank of Oslo"], "city": ["Oslo"]}),
        row("Miranda left", entities={"person": [span("Mira", 0)]}),
        row("Jill left Lima", entities={"city": ["Lima"]}, relations=[{"left": {"head": "Jill", "tail": "Lima"}}]),
    ]
    run = run_for(tmp_path, encoder(), train=rows, test=[row("In May", entities={"month": ["May"]})])
    found = run.corpus.summary()
    assert {reason: cases[0].rpartition("/")[2] for reason, cases in found["train"]["examples"].items()} == {
        "overlapping another entity": "train.jsonl:1: city: Oslo",
        "not on word boundaries": "train.jsonl:2: person: Mira",
        "that are not entities": "train.jsonl:3: left",
    }
    assert (found["train"]["gold_labels"], found["train"]["learnable_labels"]) == (5, 2)
    assert found["test"]["lost_labels"] == {"unseen in training": 1}
    with pytest.raises(UserError, match=r"train.jsonl:1: the row has no 'entities'"):
        run_for(tmp_path / "other", encoder(), train=[row("Jill left", relations=[])])


@pytest.mark.parametrize("overlap", [0, 3, 100])
@pytest.mark.parametrize("tokens", [1, 8, 9, 13, 40])
def test_each_token_is_tagged_in_exactly_one_window(tokens, overlap):
    text = list(range(tokens))
    windows = windows_of([-1, *text, -2], range(1, tokens + 1), text, 10, overlap)
    assert [tag for window in windows for tag in window.tags] == text
    for token_ids, first, tags in windows:
        assert (token_ids[0], token_ids[first : first + len(tags)], token_ids[-1]) == (-1, tags, -2)
        assert len(token_ids) <= 10
    assert (len(windows) == 1) == (tokens <= 8)
    assert all(window.first == 1 + min(overlap, 4) // 2 for window in windows[1:])


def with_tags(run, record, tags_by_word):
    """The outcome of a model that gives each word's first token these tags, and its other tokens a wrong one."""
    batch = run.task.collator(run.labels, training=False).collate([run.task.parse(record)])
    [tagged], names = batch.references
    tags = torch.full([tagged.tokens], names.index("B-person"))
    tags[[word.first for word in tagged.words]] = torch.tensor([names.index(tag) for tag in tags_by_word])
    logits = torch.nn.functional.one_hot(tags, len(names)).float()
    return run.task.evaluate(lambda inputs, predict: (torch.zeros(()), logits), batch)[1]


@pytest.mark.parametrize("max_length", [512, 6])
def test_scores_count_whole_entities_of_the_rows_own_words(tmp_path, encoder, max_length):
    record = {"tokens": WORDS, "tags": TAGS}
    run = run_for(tmp_path, encoder(), {"model.max_length": max_length}, train=[record])
    # As in seqeval, an `I` that continues nothing begins an entity, and a `B` ends the one before it.
    outcomes = with_tags(run, record, ["B-person", "B-person", "O", "I-city", "I-city", "O"])
    assert spans_of(outcomes[0].prediction) == [(0, 5, "person"), (6, 10, "person"), (16, 24, "city")]
    scores = run.task.metrics(total(outcomes), run.labels)
    assert [scores[f"entity_{name}"] for name in ("precision", "recall", "f1")] == pytest.approx([1 / 3, 1 / 2, 0.4])
    assert {name: each["f1"] for name, each in scores["per_label"]["entity"].items()} == {"city": 1, "person": 0}
    assert run.task.metrics(Counts(), run.labels)["entity_f1"] == 0


def test_a_long_text_is_trained_in_windows_and_scored_whole(tmp_path, encoder):
    long = row(" ".join([TEXT] * 20), entities={"person": ["Greta Holm"]})
    values = {"model.max_length": 32, "train.batch_size": 100, "train.max_steps": 30, "train.encoder_lr": 1e-2}
    run = run_for(tmp_path, encoder(), values, train=[long], test=[long])
    [[batch]] = local_loader(run, ALONE)(range(1, 2))
    assert batch.rows > 5
    assert batch.loss_units == len(run.task.tokenizer.tokenize(long["input"]))
    assert answers(run)[0][1].startswith("person: ")
    result = fit_and_finish(run)
    assert (result["data"]["train"]["windowed"], result["test"]["rows"]) == (1, 1)
    assert result["test"]["per_label"]["entity"]["person"]["correct"] == 20


def test_it_learns_and_the_pipeline_finds_the_same_spans(trained):
    assert read_json(trained.result)["test"]["entity_f1"] > 0.9
    tagger = pipeline("token-classification", str(trained.model), ignore_labels=[])
    for each in read_jsonl(trained.predictions):
        starts = {word.start() for word in re.finditer(r"\w+|\S", each["input"])}
        groups = tagger.group_entities([token for token in tagger(each["input"]) if token["start"] in starts])
        expected = [(group["start"], group["entity_group"]) for group in groups if group["entity_group"] != "O"]
        assert [(start, label) for start, _, label in spans_of(each["prediction"])] == expected


def test_offsets_count_in_the_text_as_it_was_given(trained):
    text = unicodedata.normalize("NFD", "é é " + ROWS[0]["input"])
    found = raytrain.load(str(trained.path))(text)["prediction"]
    assert "Copperlark" in [text[start:end] for start, end, _ in spans_of(found)]


def test_a_tagger_from_elsewhere_is_scored_and_trained_on(tmp_path, trained):
    model = AutoModelForTokenClassification.from_pretrained(trained.model)
    model.config.id2label = {place: tag.replace("person", "PER") for place, tag in model.config.id2label.items()}
    model.save_pretrained(foreign := tmp_path / "foreign")
    AutoTokenizer.from_pretrained(trained.model).save_pretrained(foreign)
    own, rows = read_json(trained.result)["test"]["entity_f1"], write_jsonl(tmp_path / "rows.jsonl", ROWS[:40])

    def scores(*keys):
        return json.loads(command("evaluate", foreign, rows, "--json", *keys).stdout)

    assert scores("token_classification.rename={person: PER}")["entity_f1"] == own
    assert scores()["data"]["lost_labels"]["unseen in training"] > 5

    values = {"token_classification.rename": {"person": "PER"}, "train.max_steps": 1}
    added = [*ROWS[:40], row("A red one", entities={"colour": ["red"]})]
    run = run_for(tmp_path, str(foreign), values, train=added, validation=ROWS[:40])
    assert fit_and_finish(run)["baseline"]["entity_f1"] == own
    assert read_json(run.folder.start)["added"] == ["B-colour", "I-colour"]
