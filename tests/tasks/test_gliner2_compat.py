"""What raytrain assumes of gliner2's tokens and of its log."""

import logging

from gliner2.processor import SchemaTransformer

from raytrain.tasks.registry import create_task
from raytrain.tasks.spans.parse import RESERVED_TOKENS
from tests.rigs.samples import make_job, row


def test_the_reserved_names_are_gliner2_s_special_tokens():
    assert set(SchemaTransformer.SPECIAL_TOKENS) == RESERVED_TOKENS


def test_neither_a_checkpoint_nor_a_word_without_tokens_draws_a_warning(tmp_path, checkpoint, caplog, monkeypatch):
    task = create_task(make_job(tmp_path, checkpoint()))
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    caplog.clear()
    parsed = task.parse(row("Mira \u200b left", entities={"person": ["Mira"]}))
    task.collator(task.merge_labels([task.gather_labels([parsed])]), training=True).measure(parsed)
    assert not caplog.records
