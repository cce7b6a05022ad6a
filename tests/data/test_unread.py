"""Whatever in the data is not read is named, and an answer is never passed over."""

import io
import json

import pyarrow as pa
import pytest
from pyarrow import parquet

from raytrain import Job, UserError
from raytrain.data.formats.conll import read_conll
from raytrain.data.formats.text import DataFile, Notes
from raytrain.data.reader import reader_of
from raytrain.errors import RowError
from raytrain.init.job_text import guess_job
from raytrain.reporting.findings import describe_split, warnings_about
from raytrain.tasks.causal_lm.parse import RowParser
from raytrain.tasks.causal_lm.preferences import with_chosen
from raytrain.tasks.causal_lm.rows import Chat, Pair, Text
from raytrain.tasks.spans.parse import parse_row
from tests.rigs.samples import row, span
from tests.rigs.stored_rows import answers, as_jsonl, read

EXTRACTION = {"task": "extraction"}
ROWS = [{"id": 1, "text": "a", "label": "x", "note": None}, {"id": 2, "text": "b", "label": "y", "note": "hm"}]


def as_parquet(rows):
    parquet.write_table(pa.Table.from_pylist(rows), file := io.BytesIO())
    return file.getvalue()


@pytest.mark.parametrize(
    ("name", "content", "values", "unread"),
    [
        ("a.jsonl", as_jsonl(ROWS), {}, {"id": 2, "note": 1}),
        ("a.parquet", as_parquet(ROWS), {}, {"id": 2, "note": 1}),
        ("a.csv", ",text,label,note\n0,a,x,\n1,b,y,hm", {}, {"": 2, "note": 1}),
        ("a.jsonl", as_jsonl(ROWS), {"data.fields.text_pair": "note"}, {"id": 2}),
        ("a.csv", "text,x,y,z\na,1,0,0\nb,0,1,1", {"data.one_hot": True, "data.label_names": ["x", "y"]}, {"z": 2}),
        (
            "a.jsonl",
            as_jsonl([{"in": {"en": "a", "fr": "b"}, "label": name, "answer": "accept"} for name in "xy"]),
            {"data.fields.text": "in.en"},
            {"in.fr": 2},
        ),
        ("a.jsonl", as_jsonl([{"text": "Ada", "spans": [[0, 3, "x"]], "tokens": [{}]}]), EXTRACTION, {"tokens": 1}),
        ("a.conll", "Ada NN B-NP B-x\nleft VB B-VP O", EXTRACTION, {"column 2": 1, "column 3": 1}),
        ("a.csv", "n,w,p,t\n1,Ada,NN,B-x\n1,left,VB,O", EXTRACTION | {"data.token_columns": [*"nwt"]}, {"p": 1}),
    ],
    ids=lambda value: value[:12] if isinstance(value, str) else "",
)
def test_fields_that_are_not_read_are_named_as_a_fact(tmp_path, encoder, name, content, values, unread):
    data = read(tmp_path, encoder(), name, content, values).corpus.summary()
    assert data["train"]["unread_fields"] == unread
    for lines in (warnings_about(data), map(str, describe_split("train", data["train"], {}))):
        [line] = [line for line in lines if "not read" in line]
        assert "Warning" not in line
        assert all(repr(name) in line for name in unread if name)


def test_one_that_may_hold_the_answer_is_a_warning(tmp_path, encoder, t5):
    def warned(model, rows, values, split="train"):
        return "".join(read(tmp_path, model, "a.jsonl", as_jsonl(rows), values).corpus.summary()[split]["doubts"])

    (tmp_path / "test.jsonl").write_text('{"text": "c", "gold_label": "x"}')
    assert "'gold_label' may hold" in warned(encoder(), ROWS, {"data.test": str(tmp_path / "test.jsonl")}, "test")
    assert "'relations' seems" in warned(
        encoder(), [row("Ada", entities={"x": ["Ada"]}) | {"relations": []}], EXTRACTION
    )
    values = {"task": "seq2seq", "data.fields.target": "rejected"}
    assert "data.fields.target=chosen" in warned(t5, [{"source": "a", "chosen": "b", "rejected": "c"}], values)


def test_the_other_files_of_a_folder_are_named_as_they_are_now(tmp_path, encoder):
    def unread():
        values = {"data.validation": str(folder / "held-out.txt")}
        run = read(tmp_path, encoder(), "data", None, values)
        return run.corpus.folder, run.corpus.summary()["train"]["unread_files"]

    (folder := tmp_path / "data").mkdir()
    (folder / ".git").mkdir()
    for name in ("a.jsonl", "held-out.txt", "b.ods", ".git/HEAD", ".git/config"):
        (folder / name).write_text(as_jsonl(ROWS))
    corpus, before = unread()
    assert before == [str(folder / ".git"), str(folder / "b.ods")]
    (folder / "b.ods").rename(folder / "c.txt")
    assert unread() == (corpus, [str(folder / ".git"), str(folder / "c.txt")])
    assert f"# Not read: {json.dumps(str(folder / 'c.txt'))}" in guess_job(str(folder), {})


NESTED = "Oslo B-org B-city\nZoo I-org O\nshut O O\n"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (NESTED, r"a.conll:1: columns 2 and 3 have tags.*data.conll_columns=\[1,2\]"),
        ("Oslo NN B-NP B-org O\nshut VB B-VP O O", "columns 4 and 5 have tags"),
        ("Oslo org city\nis O O\nshut O O", "columns 2 and 3 have tags"),
        ("Oslo B-city B-org\nZoo _ I-org\nis _ O\nnow _ O\nshut _ O", "columns 2 and 3 have tags"),
        ("It O\nis O\nOslo B-org B-city", "a.conll:3: the line has several tags"),
        ("Oslo B-org B-NP\nshut O B-VP", r"the last column does not .*=\[1,2\]"),
    ],
)
def test_conll_with_several_columns_of_tags_stops_the_job(tmp_path, encoder, content, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path, encoder(), "a.conll", content, EXTRACTION)


def test_the_key_names_one_column_of_tags_or_several(tmp_path, encoder):
    run = read(tmp_path, encoder(), "a.conll", NESTED, EXTRACTION | {"data.conll_columns": [1, 2]})
    assert answers(run) == [("Oslo Zoo shut", "org: Oslo Zoo")]
    assert run.corpus.summary()["train"]["unread_fields"] == {"column 3 (entity tags)": 1}
    [(_, record)] = read_conll(DataFile(tmp_path / "a.conll", "conll"), [1, 2, 3], Notes())
    entities = {"org": [span("Oslo Zoo", 0)], "city": [span("Oslo", 0)]}
    assert parse_row(record) == parse_row(row("Oslo Zoo shut", entities=entities))
    with pytest.raises(UserError, match="columns 2 and 3 have tags"):
        guess_job(str(tmp_path / "a.conll"), {})


ASKED, GOOD = {"role": "user", "content": "6 times 7?"}, {"role": "assistant", "content": "It is 42."}
BAD = GOOD | {"content": "It is 48."}
SHARE_GPT = [{"from": "human", "value": "6 times 7?"}, *({"from": "gpt", "value": n["content"]} for n in (GOOD, BAD))]
PAIR, CHAT = Pair("6 times 7?", "It is 42."), [ASKED, GOOD]


@pytest.mark.parametrize("guessed", [False, True])
@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"rejected": "It is 48.", "chosen": "It is 42.", "prompt": "6 times 7?"}, PAIR),
        ({"instruction": "6 times 7?", "chosen_response": "It is 42.", "rejected_response": "It is 48."}, PAIR),
        ({"prompt": "6 times 7?", "preferred": "It is 42.", "dispreferred": "It is 48.", "source": "web"}, PAIR),
        ({"prompt": [ASKED], "chosen": [GOOD], "rejected": [BAD]}, CHAT),
        ({"prompt": "6 times 7?", "chosen": CHAT, "rejected": [ASKED, BAD]}, CHAT),
        ({"prompt": "6 times 7?", "chosen": CHAT, "rejected": [ASKED, BAD], "messages": CHAT}, CHAT),
        ({"chosen": CHAT, "rejected": [ASKED, BAD], "source": "web"}, CHAT),
        ({"messages": [ASKED], "chosen": "It is 42.", "rejected": "It is 48."}, CHAT),
        ({"conversations": SHARE_GPT[:1], "chosen": SHARE_GPT[1], "rejected": SHARE_GPT[2]}, CHAT),
        ({"chosen": "Q: 6 times 7? A: 42", "rejected": "Q: 6 times 7? A: 48"}, Text("Q: 6 times 7? A: 42")),
    ],
)
def test_a_language_model_learns_the_chosen_answer(tmp_path, record, expected, guessed):
    (tmp_path / "a.jsonl").write_text(as_jsonl([record] * 2))
    (tmp_path / "job.yaml").write_text(guess_job(str(tmp_path / "a.jsonl"), {"task": "causal_lm"}))
    plain = Job(task="causal_lm", model={"name": "some/model"}, data={"train": "-"})
    job = Job.load(tmp_path / "job.yaml") if guessed else plain
    found = RowParser(job).parse(with_chosen(record, job))
    if isinstance(found, Chat):
        assert found.answers == [1]
        found = [{"role": each["role"], "content": each["content"]} for each in found.messages]
    assert (job.task, found) == ("causal_lm", expected)


def test_an_answer_is_not_learnt_without_its_question_nor_taken_for_a_message():
    job = Job(task="causal_lm", model={"name": "some/model"}, data={"train": "-"})
    with pytest.raises(RowError, match=r"data\.fields\.source"):
        RowParser(job).parse(with_chosen({"problem": "6 times 7?", "chosen": "42", "rejected": "48"}, job))
    job, record = job.replace({"data.fields.target": "json"}), {"prompt": "a", "json": '{"from": "Oslo"}'}
    assert with_chosen(record, job) is record


@pytest.mark.parametrize(
    ("task", "role", "others"),
    [
        ("preference", "chosen", {"prompt": "Your verdict?", "rejected": "accept"}),
        ("embedding", "negative", {"query": "Say yes.", "positive": "accept"}),
    ],
)
def test_an_answer_that_the_job_gives_a_role_is_no_verdict(task, role, others):
    job = Job(task=task, model={"name": "some/model"}, data={"train": "-", "fields": {role: "answer"}})
    assert reader_of(job).adapt(record := others | {"answer": "reject"}) == record
