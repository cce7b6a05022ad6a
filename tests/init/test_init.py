"""`raytrain init`, as a command."""

import pytest
from typer.testing import CliRunner

import raytrain
from raytrain import Job
from raytrain.cli import _app
from raytrain.reporting.summary import describe_check
from tests.rigs.ranks import make_run
from tests.rigs.samples import EXAMPLE, command


@pytest.mark.parametrize(
    ("name", "content", "task", "fields"),
    [
        (
            "a.csv",
            "Id,Review,Stars\n1,Very good,5\n2,Too bad,1\n3,So good,5",
            "classification",
            {"text": "Review", "label": "Stars"},
        ),
        (
            "a.csv",
            "one;two;score\nA cat;A dog;2,5\nA car;A bus;3",
            "regression",
            {"text": "one", "text_pair": "two", "label": "score"},
        ),
        ("a.tsv", "en\tde\nA cat\tEine Katze\nA dog\tEin Hund", "seq2seq", {"source": "en", "target": "de"}),
        (
            "a.jsonl",
            '{"question": "Who?", "options": ["a", "b"], "answer": 0}',
            "multiple_choice",
            {"choices": "options", "label": "answer"},
        ),
        ("a.jsonl", '{"text": "Ada", "label": [[0, 3, "person"]]}', "extraction", {}),
        ("a.txt", "Ada B-person\nleft O\n", "extraction", {}),
    ],
)
def test_init_guesses_the_task_and_the_fields(tmp_path, name, content, task, fields):
    (tmp_path / name).write_text(content)
    command = ["init", str(tmp_path / name), "--output", str(tmp_path / "job.yaml")]
    assert CliRunner().invoke(_app, command).exit_code == 0
    job = Job.load(tmp_path / "job.yaml")
    assert (job.task, job.data.fields.model_dump(exclude_defaults=True), job.data.validation) == (task, fields, 0.1)
    assert CliRunner().invoke(_app, command).exit_code == 2


@pytest.mark.parametrize(("name", "model"), [("Ada", "base"), ("Ада", "multi")])
def test_init_proposes_an_extraction_model_that_reads_the_script(tmp_path, name, model):
    (tmp_path / "a.txt").write_text(f"{name} B-person\n", encoding="utf-8")
    assert command("init", tmp_path / "a.txt", "--output", tmp_path / "job.yaml").exit_code == 0
    assert Job.load(tmp_path / "job.yaml").model.name == f"fastino/gliner2.5-{model}-v1"


TOKENS = "Sentence #,Word,POS,Tag\ns1,Ada,NN,B-x\n,left,VB,O\n,us,PR,O\ns2,Nils,NN,B-x\n,came,VB,O\n"
STUDIO = '{"data": {"body": "%s"}, "annotations": [{"result": [{"value": {"choices": ["%s"]}}]}], "project": 1}\n'


@pytest.mark.parametrize(
    ("name", "content", "keys"),
    [
        (
            "a.csv",
            "Note,Kind\nWhy so late,question\nIt broke,gripe\nIt is wet,gripe",
            {"fields": {"text": "Note", "label": "Kind"}},
        ),
        (
            "a.csv",
            "Shop,North\n\nNote,Kind\nIt is late,x\nIt broke,x\nIt is wet,y",
            {"fields": {"text": "Note", "label": "Kind"}},
        ),
        (
            "a.csv",
            "It is late,x\nIt broke,x\nIt is wet,y",
            {"columns": ["column_1", "column_2"], "fields": {"text": "column_1", "label": "column_2"}},
        ),
        (
            "a.csv",
            "sent,note,label\n2026-01-02T10:00:00Z,Late,x\n2026-01-03T10:00:00Z,Wet,y",
            {"fields": {"text": "note"}},
        ),
        ("a.csv", "sent,note,label\n1 Mar 2026 9:00 AM,Late,x\nMarch 2nd 2026,Wet,y", {"fields": {"text": "note"}}),
        ("a.csv", "text,label\na,x|y\nb,x\nc,y", {"label_separator": "|"}),
        ("a.csv", "text,label\na,0\nb,1\nc,2\nd,-1\ne,", {"no_label": ["-1", ""]}),
        ("a.csv", "text,label\na,[0 1]\nb,[1 0]", {"one_hot": True}),
        ("a.csv", "text,late,wet\na,0,1\nb,1,1", {"one_hot": True, "label_names": ["late", "wet"]}),
        ("a.csv", TOKENS, {"token_columns": ["Sentence #", "Word", "Tag"]}),
        ("a.tsv", TOKENS.replace(",", "\t"), {"token_columns": ["Sentence #", "Word", "Tag"]}),
        ("a.tsv", "1\tOslo\tB-x\tB-x\n2\tZoo\tI-x\tO\n3\tshut\tO\tO", {"conll_columns": [2, 3]}),
        ("a.jsonl", '{"question": "Who?", "choices": ["a", "b"], "label": 2}', {"first_choice": 1}),
        ("a.jsonl", '{"id": 1, "data": "Ada", "label": [[0, 3, "x"]]}', {"fields": {"text": "data"}}),
        (
            "a.jsonl",
            '{"t": {"en": "A cat", "de": "Die Katze"}}\n{"t": {"en": "A dog", "de": "Der Hund"}}',
            {"fields": {"source": "t.en", "target": "t.de"}},
        ),
        ("a.jsonl", STUDIO % ("Late", "x") + STUDIO % ("Wet", "y"), {"fields": {"text": "body"}}),
    ],
)
def test_init_writes_the_keys_that_read_a_file(tmp_path, encoder, t5, name, content, keys):
    (tmp_path / name).write_text(content)
    assert command("init", tmp_path / name, "-o", tmp_path / "job.yaml").exit_code == 0
    job = Job.load(tmp_path / "job.yaml", ["data.validation=null"])
    assert job.data.model_dump(exclude_defaults=True, exclude={"train"}) == keys
    run = make_run(job.replace({"model.name": t5 if job.task == "seq2seq" else encoder(), "storage": tmp_path}))
    assert run.corpus.summary()["train"]["doubts"] == []


def test_init_asks_for_what_it_cannot_tell(tmp_path):
    (tmp_path / "a.csv").write_bytes(b"at,note,kind\n1,Caf\xe9 shut,x\n2,It broke,y")
    (tmp_path / "b.csv").write_text("at,project\n2026-01-02 10:00,1\n2026-01-03 10:00,1")
    for name, key in (("a.csv", "data.encoding="), ("b.csv", "data.fields.text=")):
        refused = command("init", tmp_path / name, "-o", tmp_path / "job.yaml")
        assert (refused.exit_code, key in refused.stderr) == (2, True)
    command("init", tmp_path / "a.csv", "data.encoding=cp1252", "data.fields.label=at", "-o", tmp_path / "job.yaml")
    data = Job.load(tmp_path / "job.yaml").data
    assert (data.encoding, data.fields.text, data.fields.label) == ("cp1252", "note", "at")


def test_init_finds_the_splits_in_a_folder(tmp_path, encoder):
    CliRunner().invoke(_app, ["init", str(EXAMPLE / "topics"), "--output", str(tmp_path / "job.yaml")])
    job = Job.load(tmp_path / "job.yaml").replace({"model.name": encoder(), "storage": str(tmp_path)})
    assert (job.name, job.data.test) == ("topics", [str(EXAMPLE / "topics" / "test.jsonl")])
    assert len(raytrain.check(job)["data"]["validation"]["label_counts"]) == 3
    with pytest.raises(raytrain.UserError, match="No row could be read: check the task"):
        raytrain.check(job.replace({"task": "extraction"}))
    few = job.replace({"data.validation": 0.02})
    assert "too few rows" in "".join(describe_check(raytrain.check(few)))


@pytest.mark.parametrize(("folder", "mixed"), [(EXAMPLE, True), (EXAMPLE / "topics", False)])
def test_init_tells_of_files_for_another_task(tmp_path, folder, mixed):
    done = CliRunner().invoke(_app, ["init", str(folder), "--output", str(tmp_path / "job.yaml")])
    assert (done.exit_code, "another task" in done.stdout) == (0, mixed)
