"""The task `preference`, beside TRL."""

import json
import shutil

import pytest
import torch

import raytrain
from raytrain import UserError
from raytrain.events import Notice
from raytrain.training import annotations
from raytrain.training.batches import SplitCollator
from raytrain.training.model_setup import build_model
from tests.rigs import models
from tests.rigs.queries import PREFERENCES
from tests.rigs.ranks import ALONE, Killed, begun, finished, first_step, fit, kill_at, make_run
from tests.rigs.samples import guessed, make_job

STILL = {"task": "preference", "train.max_steps": 4, "train.log_every": 1, "causal_lm.max_new_tokens": 4}
LEARNS = STILL | {"train.encoder_lr": 1e-3}


def turn(role, content):
    return {"role": role, "content": content}


def dpo_trainer(folder, model, reference, rows):
    from datasets import Dataset
    from trl import DPOConfig, DPOTrainer

    settings = {"use_cpu": True, "bf16": False, "report_to": "none", "activation_checkpointing": False}
    config = DPOConfig(str(folder / "trl"), per_device_eval_batch_size=len(rows), **settings)
    rows = Dataset.from_list(rows)
    return DPOTrainer(model, reference, config, train_dataset=rows, eval_dataset=rows)


@pytest.mark.parametrize("family", ["llama", "bloom"])
def test_the_loss_the_gradients_and_the_scores_are_trls(tmp_path, family):
    from transformers import AutoModelForCausalLM

    # TRL also trains on what a template puts after an answer's last token.
    tokenizer = models.build_decoder_tokenizer(template=models.CHATML.replace("<|im_end|>\\n", "<|im_end|>"))
    start = models.save_decoder(tmp_path / "start", family, tokenizer)
    rows = [
        {name: [turn("user" if name == "prompt" else "assistant", text)] for name, text in row.items()}
        for row in PREFERENCES
    ]
    job = make_job(tmp_path, start, LEARNS | {"train.max_tokens": 100}, train=rows[:9], test=rows)
    folder = finished(job)
    trained, first = (AutoModelForCausalLM.from_pretrained(each) for each in (folder.model, start))
    theirs, ours = dpo_trainer(tmp_path, trained, first, rows).evaluate(), folder.read_result()["test"]
    expected = [theirs[f"eval_{name}"] for name in ("loss", "rewards/accuracies", "rewards/margins")]
    assert [ours[name] for name in ("loss", "accuracy", "margin")] == pytest.approx(expected, rel=1e-3)
    assert ours["accuracy"] > 0.5

    peer = dpo_trainer(tmp_path, trained, first, rows[:9])
    (loss := peer.compute_loss(trained, peer.data_collator(list(peer.train_dataset)))).backward()
    shifts = {name: (each - first.get_parameter(name)).detach() for name, each in trained.named_parameters()}
    found, gradients = first_step(make_run(job), shifts)
    assert found == pytest.approx(loss.item(), rel=1e-3)
    torch.testing.assert_close(
        gradients, {n: each.grad for n, each in trained.named_parameters()}, rtol=1e-3, atol=1e-4
    )


ASKED, BETTER, WORSE = turn("user", "Tea?"), turn("assistant", "Yes, please."), turn("assistant", "No.")


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": [ASKED], "chosen": [BETTER], "rejected": [WORSE]},
        {"chosen": [ASKED, BETTER], "rejected": [ASKED, WORSE]},
        {"prompt": "Tea?", "chosen": [ASKED, BETTER], "rejected": [ASKED, WORSE], "messages": [ASKED, BETTER]},
        {"conversations": [{"from": "human", "value": "Tea?"}], "chosen": BETTER, "rejected": WORSE},
        {"instruction": "Tea?", "input": "", "chosen": "Yes, please.", "rejected": "No."},
        {"question": "Tea?", "response_j": "Yes, please.", "response_k": "No."},
        {"prompt": json.dumps([ASKED]), "chosen": json.dumps([BETTER]), "rejected": json.dumps([WORSE])},
    ],
)
def test_every_usual_layout_gives_the_same_tokens(tmp_path, llama, row):
    plain = {"prompt": "Tea?", "chosen": "Yes, please.", "rejected": "No."}
    run = make_run(make_job(tmp_path, llama, STILL, train=[row, plain]))
    collator = run.task.collator(run.labels, training=True)
    found, expected = (collator.collate([run.task.parse(each)]).inputs.tokens for each in (row, plain))
    assert found.rows.rows.token_ids.tolist() == expected.rows.rows.token_ids.tolist()
    assert found.targets.tolist() == expected.targets.tolist()
    assert not run.corpus.summary()["train"]["unread_fields"]
    assert guessed(tmp_path, [row] * 3).task == "preference"


def test_what_both_answers_begin_with_is_computed_once_and_not_predicted(tmp_path, llama):
    rows = [{"prompt": "Tea?", "chosen": "Yes of course I do", "rejected": "Yes of course not"}]
    run = make_run(make_job(tmp_path, llama, STILL, train=rows))
    tokens = run.task.collator(run.labels, training=True).collate([run.task.parse(rows[0])]).inputs.tokens
    assert run.task.template.spell(tokens.targets.tolist()) == " I do<|im_end|> not<|im_end|>"
    assert run.task.template.spell(tokens.rows.rows.token_ids[tokens.rows.kept].tolist()).count("Tea") == 1


def test_pairs_that_do_not_differ_are_left_out_and_counted(tmp_path, llama):
    same = {"prompt": "Tea?", "chosen": "Yes.", "rejected": "Yes."}
    late = {"prompt": "Tea?", "chosen": "so " * 200 + "yes", "rejected": "so " * 200 + "no"}
    run = make_run(make_job(tmp_path, llama, STILL | {"model.max_length": 128}, train=[*PREFERENCES, same, late]))
    found = run.corpus.summary()["train"]
    assert (found["rows"], list(found["left_out"].values())) == (len(PREFERENCES), [1, 1])


def test_a_chat_that_the_template_would_change_is_refused(tmp_path, llama):
    row = PREFERENCES[0] | {"tools": [{"type": "function", "function": {"name": "brew", "parameters": {}}}]}
    with pytest.raises(UserError, match=r"train\.jsonl:1: the chat template does not show"):
        make_run(make_job(tmp_path, llama, STILL, train=[row]))


def test_the_reference_runs_once_before_training_and_not_on_a_resume(tmp_path, llama, monkeypatch):
    loads, load = [], annotations.load_for_scoring
    monkeypatch.setattr(annotations, "load_for_scoring", lambda *given: loads.append(1) or load(*given))
    values = LEARNS | {"train.max_steps": 6, "train.save_every": 2}
    run = begun(make_job(tmp_path, llama, values, train=PREFERENCES, validation=PREFERENCES[:4], test=PREFERENCES[:3]))
    with pytest.raises(Killed):
        fit(run, report=kill_at(3))
    progress = fit(run).progress
    assert len(loads) == 1
    assert (progress.baseline["validation"]["accuracy"], progress.best["validation"]["accuracy"]) == (0.5, 1)
    [batch] = SplitCollator(run, "train", ALONE).collate_step(1)
    assert build_model(run.task, run.labels)(batch.inputs).item() / batch.rows == pytest.approx(0.6931, abs=1e-4)


def test_the_pass_of_the_reference_tells_how_far_it_is(tmp_path, llama, monkeypatch):
    monkeypatch.setattr(annotations, "_SECONDS_BETWEEN_NOTICES", 0)
    monkeypatch.setattr(annotations, "ROWS_PER_RANK", 3)
    events = []
    fit(
        begun(make_job(tmp_path, llama, {"task": "preference", "train.max_steps": 1}, train=PREFERENCES[:4])),
        ALONE,
        events.append,
    )
    said = [event.text.strip() for event in events if isinstance(event, Notice)]
    assert said == ["Scoring the rows of data.train once, before training", "3 of 4 rows", "4 of 4 rows"]


def test_an_export_is_scored_against_its_start_or_says_that_it_cannot_be(tmp_path, llama):
    folder = finished(make_job(tmp_path, llama, LEARNS, train=PREFERENCES, test=PREFERENCES))
    margin = folder.read_result()["test"]["margin"]
    assert raytrain.evaluate(folder.path)["margin"] == pytest.approx(margin, rel=1e-3) != 0
    moved = shutil.copytree(folder.model, tmp_path / "moved")
    with pytest.raises(UserError, match="only its run knows"):
        raytrain.evaluate(moved, PREFERENCES)
    assert isinstance(raytrain.load(moved)("Tea?")["prediction"], str)
