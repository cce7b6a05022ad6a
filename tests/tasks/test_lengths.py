"""The lengths that a run takes from its data, and rows that are far longer than the model's window."""

import shutil
from unittest.mock import patch

import pytest
import torch
from tokenizers import Tokenizer
from transformers import AutoConfig, AutoModel, AutoTokenizer

import raytrain
from raytrain import Job, UserError
from raytrain.commands.choices import prepared_run
from raytrain.inference.predictor import open_trained
from raytrain.job import CausalLm
from raytrain.models import kernels
from raytrain.models.packing import pack
from raytrain.storage.files import read_json
from raytrain.storage.run_folder import RunFolder
from raytrain.tasks.causal_lm.legacy import LegacyTemplate
from raytrain.tasks.causal_lm.rows import Chat
from raytrain.tasks.extraction.windows import TOO_WIDE
from raytrain.tasks.registry import create_task
from tests.rigs import models
from tests.rigs.ranks import Ranks, begun, finished, fit, fit_and_finish, make_run
from tests.rigs.samples import MIXED, SPAN_HEADS, approximately, make_job, mood, read_jsonl, row, write_jsonl

NAMES = "Mira Nils Greta Vera Ravi Noor Jill Kofi".split()
FILLER = "and then the parcel left "
ONE_STEP = {"train.max_steps": 1, "train.batch_size": 2}


@pytest.fixture(scope="module")
def resized(tmp_path_factory):
    """A model of that family with so many positions."""

    def build(family, positions):
        folder = tmp_path_factory.mktemp(family)
        if family == "llama":
            tokenizer = models.build_decoder_tokenizer()
            return models.save_decoder(folder, family, tokenizer, max_position_embeddings=positions)
        tokenizer = models.build_tokenizer()
        size = models.FAMILIES[family] | {"max_position_embeddings": positions, "vocab_size": len(tokenizer)}
        AutoModel.from_config(AutoConfig.for_model(family, pad_token_id=1, **size)).save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        return str(folder)

    return build


def default_job(folder, model, rows, values=None):
    """With no key of extraction stated."""
    file = write_jsonl(folder / "rows.jsonl", rows)
    job = Job(storage=folder / "runs", model={"name": model}, data={"train": file, "test": file})
    return job.replace(ONE_STEP | (values or {}))


def assert_nothing_is_lost(run):
    for split in run.corpus.summary().values():
        assert (split["lost_labels"], split["truncated"], split["rejected"]) == ({}, 0, 0)


def chat(*texts):
    return {"messages": [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]}


@pytest.mark.parametrize(
    ("family", "positions", "words", "expected"),
    [("bert", 4096, 20, 512), ("bert", 4096, 130, 1024), ("bert", 128, 5, 128), ("deberta-v2", 512, 130, 1024)],
)
def test_a_classifier_reads_its_texts_whole(tmp_path, resized, family, positions, words, expected):
    rows = [{"text": FILLER * words, "label": "a"}, {"text": "Short", "label": "b"}]
    run = make_run(default_job(tmp_path, resized(family, positions), rows, {"task": "classification"}))
    assert run.job.model.max_length == expected
    assert_nothing_is_lost(run)
    fit_and_finish(run)
    assert not any("truncated" in each for each in raytrain.predict(run.folder.model, rows))


def test_only_what_the_model_cannot_take_or_the_job_forbids_is_cut(tmp_path, resized):
    rows = [{"text": FILLER * words, "label": str(words)} for words in (1, 130, 900)]
    job = default_job(tmp_path, resized("bert", 1500), rows, {"task": "classification"})
    for values, length, cut in (({}, 1500, 1), ({"model.max_length": 512}, 512, 2)):
        run = make_run(job.replace(values))
        assert (run.job.model.max_length, run.corpus.summary()["train"]["truncated"]) == (length, cut)


@pytest.mark.parametrize("texts", [("Why?", FILLER * 130), (FILLER * 130, "So.")], ids=["answer", "prompt"])
def test_a_long_chat_is_learnt_and_generated_whole(tmp_path, resized, texts):
    values = {"task": "causal_lm", "causal_lm.generate": True}
    run = make_run(default_job(tmp_path, resized("llama", 8192), [chat(*texts)], values))
    assert_nothing_is_lost(run)
    assert 512 < run.corpus.summary()["train"]["tokens"]["max"] <= run.job.model.max_length < 8192
    assert (run.job.causal_lm.max_new_tokens > 512) == (texts[0] == "Why?")


def test_long_sources_and_targets_are_kept_in_every_split(tmp_path, t5):
    job = default_job(tmp_path, t5, [{"source": FILLER * 130, "target": "a"}], {"task": "seq2seq"})
    longer = write_jsonl(tmp_path / "longer.jsonl", [{"source": "a", "target": FILLER * 10}])
    assert_nothing_is_lost(make_run(job.replace({"data.validation": longer})))


EXTRACTION = {
    "document": [row(FILLER * 300 + "Mira", entities={"person": ["Mira"]})],
    "wide": [row("See " + FILLER * 3 + "now", entities={"clause": [(FILLER * 3).strip()]})],
    "wide in a document": [
        row(FILLER * at + "Oslo " * 59 + "Lima " + FILLER * 150, entities={"list": ["Oslo " * 59 + "Lima"]})
        for at in range(60, 110, 7)
    ],
    "far apart": [
        row(FILLER * at + "Ravi " + FILLER * 15 + "Noor " + FILLER * 99, relations=[{"a": {"x": "Ravi", "y": "Noor"}}])
        for at in range(60, 110, 7)
    ],
    "beyond a window": [row("Ravi " + FILLER * 150 + "Noor", relations=[{"knows": {"head": "Ravi", "tail": "Noor"}}])],
    "long prompt": [row("Fine", classifications=[mood("label 1") | {"labels": [f"label {n}" for n in range(200)]}])],
}


@pytest.mark.parametrize("case", EXTRACTION)
def test_extraction_loses_no_label_to_a_length(tmp_path, resized, case):
    run = make_run(default_job(tmp_path, resized("bert", 4096), EXTRACTION[case]))
    assert_nothing_is_lost(run)
    assert (run.job.model.max_length > 512) == (case in ("beyond a window", "long prompt"))


def test_a_wide_mention_that_a_window_finds_is_not_lost_in_the_merge(tmp_path, encoder):
    rows = EXTRACTION["wide in a document"]
    run = make_run(default_job(tmp_path, encoder(), rows))
    for document in run.task.collator(run.labels, training=False).collate([*map(run.task.parse, rows)]).references:
        start = document.whole.text.index("Oslo")
        assert len(document.windows) > 1
        assert [bool(window.held) for window in document.windows if start in window.own] == [True]


def test_a_prompt_that_the_model_cannot_take_is_still_refused(tmp_path, encoder):
    with pytest.raises(UserError, match=r"rows.jsonl:1: the schema prompt leaves no room"):
        make_run(default_job(tmp_path, encoder(), EXTRACTION["long prompt"]))


@pytest.mark.slow
def test_new_span_heads_find_as_many_instances_as_the_data_has(tmp_path, encoder):
    def listing(names):
        relations = [{"knows": {"head": name, "tail": "Oslo"}} for name in names]
        return row(" ".join([*names, "Oslo"]), relations=relations, json_structures=[{"a": {"b": n}} for n in names])

    rows = [listing(NAMES[:5]), *(listing([name]) for name in NAMES)]
    values = {"train.max_steps": 250, "train.batch_size": 9, "train.encoder_lr": 3e-3, "train.head_lr": 3e-3}
    run = make_run(default_job(tmp_path, encoder(), rows, values | SPAN_HEADS | {"model.dropout": 0.0}))
    assert (run.job.extraction.relation_instances, run.job.extraction.structure_instances) == (5, 5)
    test = fit_and_finish(run)["test"]
    assert (test["relation_recall"], test["structure_recall"]) == (1, 1)


def test_a_run_keeps_its_lengths_and_another_in_its_folder_gets_its_own(tmp_path, encoder):
    job = default_job(tmp_path, encoder(), EXTRACTION["wide"])
    fit(begun(job.replace({"extraction.max_width": 8})))
    assert (run := make_run(job)).job.extraction.max_width == 8
    assert run.corpus.splits["train"].findings.lost_labels == {TOO_WIDE: 1}
    write_jsonl(tmp_path / "rows.jsonl", EXTRACTION["wide"] * 2)
    assert prepared_run(create_task(job), RunFolder.of(job)).job.extraction.max_width == 15


@pytest.mark.parametrize(
    ("architecture", "key", "value"), [("span", "max_width", 15), ("boundary", "max_mentions", 62)]
)
def test_rows_are_prepared_once_though_they_raise_a_limit(tmp_path, encoder, architecture, key, value):
    numbers = [str(number) for number in range(41)]
    rows = [*EXTRACTION["wide"], row(" ".join(numbers), entities={"number": numbers})]
    run = make_run(default_job(tmp_path, encoder(), rows, {"extraction.architecture": architecture}))
    assert getattr(run.job.extraction, key) == value
    assert_nothing_is_lost(run)
    assert [each for each in run.folder.cache.iterdir() if each.is_dir()] == [run.corpus.folder]


def test_a_trained_model_is_not_taken_to_find_mentions_wider_than_it_does(tmp_path, encoder):
    run = make_run(default_job(tmp_path, encoder(), [row("See Oslo", entities={"clause": ["Oslo"]})]))
    fit_and_finish(run)
    task = open_trained(str(run.folder.model), {}).task
    measured = task.collator(run.labels, training=False).measure(task.parse(EXTRACTION["wide"][0]))
    assert [reason for reason, _ in measured.lost_labels] == [TOO_WIDE]


LONG = [row((FILLER * 9 + "Mira met Nils in Oslo ") * size, entities={"person": ["Mira"]}) for size in (12, 1, 5)]
IN_WINDOWS = ONE_STEP | {"model.max_length": 64, "train.max_tokens": 130}
UNSURE = {"model.threshold": 0.01, "extraction.guided": False, "train.encoder_lr": 1e-5, "train.head_lr": 5e-4}
"""Heads that have hardly trained, and so find spans everywhere."""
WINDOWED = {
    "extraction": (LONG, UNSURE),
    "token_classification": (LONG, {}),
    "causal_lm": ([{"text": each["input"]} for each in LONG], {}),
}


def job_in_windows(task, folder, encoder, llama):
    rows, values = WINDOWED[task]
    model = llama if task == "causal_lm" else encoder()
    return make_job(folder, model, IN_WINDOWS | values | {"task": task}, train=rows, validation=rows, test=rows)


@pytest.mark.parametrize("windows", [True, False])
def test_what_is_scored_is_what_is_served(tmp_path, encoder, windows):
    job = job_in_windows("extraction", tmp_path, encoder, None).replace({"extraction.windows": windows})
    folder = finished(job)
    tested = [each["prediction"] for each in read_jsonl(folder.predictions)]
    assert max(span["start"] for span in tested[0]["entities"]["person"]) > len(LONG[0]["input"]) / 2
    assert [each["prediction"] for each in raytrain.predict(folder.path, LONG)] == approximately(tested)
    assert raytrain.evaluate(folder.path)["entity_f1"] == read_json(folder.result)["test"]["entity_f1"]


@pytest.mark.parametrize("task", WINDOWED)
def test_no_pass_grows_with_the_text_and_the_answer_is_that_of_one_pass(tmp_path, encoder, llama, task):
    run = make_run(job_in_windows(task, tmp_path, encoder, llama))
    model, sizes, found = run.task.build_model(run.labels).eval(), [], []
    model.encoder.get_input_embeddings().register_forward_hook(lambda _, ids, __: sizes.append(ids[0].numel()))
    for own in (run.with_values({"train.max_tokens": 10**6}).task, run.task):
        sizes.clear()
        batch = own.collator(run.labels, training=False).collate([own.parse(WINDOWED[task][0][0])])
        with torch.no_grad():
            loss, [outcome] = own.evaluate(model, batch)
        found.append([loss.item(), outcome.prediction])
    assert max(sizes) <= 130 < 600 < sum(sizes)
    assert found[1] == [pytest.approx(found[0][0], rel=1e-4), approximately(found[0][1])]


@pytest.mark.slow
def test_workers_that_share_the_weights_score_rows_of_unequal_length(tmp_path, encoder, llama):
    with Ranks(2) as pair:
        for task in WINDOWED:
            job = job_in_windows(task, tmp_path / task, encoder, llama).replace({"model.dropout": 0.0})
            expected = fit_and_finish(make_run(job))
            for strategy in ("zero3", "fsdp"):
                found, _ = pair(fit_and_finish, make_run(job.replace({"name": strategy, "scaling.strategy": strategy})))
                for split in ("validation", "test"):
                    assert found[split]["loss"] == pytest.approx(expected[split]["loss"], rel=1e-3)


@pytest.mark.parametrize("reach", [None, 40])
def test_a_long_row_is_attended_in_blocks_that_keep_no_scores(reach):
    packed, kept = pack([[0] * 1100, [0] * 7], []), []
    states = [torch.randn(1107, 2, 8, requires_grad=True) for _ in range(3)]
    with torch.autograd.graph.saved_tensors_hooks(lambda each: (kept.append(each.numel()), each)[1], lambda each: each):
        found = kernels.attend_row_by_row(*states, packed, 0.0, reach)
    assert max(kept) < 1100 * 100
    expected = kernels.attend_on_grid(*states, packed, 0.0, reach)
    torch.testing.assert_close(
        *([each, *torch.autograd.grad(each.square().sum(), states)] for each in (found, expected)), atol=1e-4, rtol=1e-4
    )


NUMBERED = models.CHATML.replace("m.role", "m.role + loop.index | string")
THINKS_LAST = models.CHATML.replace(
    "m.content", "('<think></think>' if loop.last and loop.index > 1 else '') + m.content"
)


@pytest.mark.parametrize(
    "text", [models.CHATML, THINKS_LAST, NUMBERED, None], ids=["chatml", "last", "numbered", "none"]
)
def test_a_chat_of_many_turns_costs_a_few_renderings_and_gives_the_same_tokens(text):
    template = LegacyTemplate(models.build_decoder_tokenizer(template=text), CausalLm(system="Be brief."))
    long, rendered, render = Chat(chat(*(f"Turn {number}" for number in range(202)))["messages"]), [], template._render
    with patch("raytrain.tasks.causal_lm.legacy.ANSWERS_IN_AN_EXCERPT", 1000):
        [expected] = template.sequences(long)
    template._render = lambda chat, **asks: (rendered.append(len(chat.messages)), render(chat, **asks))[1]
    assert template.sequences(long) == [expected]
    assert len(expected.answers) == 101
    assert (sum(rendered) < 30 * 202) == (text != NUMBERED)


@pytest.mark.parametrize("task", ["extraction", "token_classification", "classification", "seq2seq", "causal_lm"])
def test_an_export_neither_pads_nor_cuts_and_names_no_local_path(tmp_path, encoder, t5, llama, task):
    start = shutil.copytree({"seq2seq": t5, "causal_lm": llama}.get(task, encoder()), tmp_path / "private" / "start")
    stored = Tokenizer.from_file(str(start / "tokenizer.json"))
    stored.enable_truncation(128)
    stored.enable_padding(length=128, pad_id=1, pad_token=stored.id_to_token(1))
    stored.save(str(start / "tokenizer.json"))
    rows = [each | {"text": "a", "source": "a", "target": "b", "label": "ab"[at % 2]} for at, each in enumerate(LONG)]
    rows = MIXED[:2] if task in ("extraction", "token_classification") else rows
    rows = [chat("a", "b")] if task == "causal_lm" else rows
    export = finished(make_job(tmp_path, str(start), ONE_STEP | {"task": task}, train=rows)).model

    plain, own = Tokenizer.from_file(str(export / "tokenizer.json")), AutoTokenizer.from_pretrained(export)
    for text in ("Mira", FILLER * 60):
        assert plain.encode(text).ids == own(text)["input_ids"]
    assert len(plain.encode("Mira")) < 128 < len(plain.encode(FILLER * 60))
    assert [file.name for file in export.rglob("*") if file.is_file() and b"private" in file.read_bytes()] == []
