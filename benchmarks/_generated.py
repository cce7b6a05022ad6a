"""Models built from configs, and rows of made-up words for each task, so that a measurement needs no download."""

from pathlib import Path
from random import Random
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

Row = dict[str, Any]

DEBERTA_V3 = {
    "relative_attention": True,
    "position_biased_input": False,
    "position_buckets": 256,
    "pos_att_type": ["p2c", "c2p"],
    "share_att_key": True,
    "norm_rel_ebd": "layer_norm",
}
_WORDS = 200
_SPECIAL = ["[PAD]", "[UNK]", "<s>", "</s>"]
_IDS = {"pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3}
_SMALL: dict[str, Any] = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 96}
_SMALL["initializer_range"] = 0.1  # Larger than usual, or all rows get nearly the same output, and a fault would hide.
_BASE = {"hidden_size": 768, "num_hidden_layers": 12, "num_attention_heads": 12, "intermediate_size": 3072}
_SMALL_DECODER = _SMALL | {"num_key_value_heads": 2, "head_dim": 16}
_WINDOW = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
_T5 = {"decoder_start_token_id": 0}
_SMALL_CONFIGS: dict[str, dict[str, Any]] = {
    "bert": _SMALL,
    "deberta-v2": _SMALL | DEBERTA_V3,
    "modernbert": _SMALL | {"local_attention": 8, "cls_token_id": 2, "sep_token_id": 3},
    "t5": _T5 | {"d_model": 64, "d_kv": 16, "d_ff": 96, "num_layers": 2, "num_heads": 4},
    "llama": _SMALL_DECODER,
    "qwen3": _SMALL_DECODER,
    "gemma3_text": _SMALL_DECODER | _WINDOW,
    "bloom": {"hidden_size": 64, "n_layer": 2, "n_head": 4},
}
_FULL_CONFIGS: dict[str, dict[str, Any]] = {
    "bert": _BASE | {"vocab_size": 30_522},
    "t5": _T5 | {"vocab_size": 32_128},  # The default size is t5-small's.
    "llama": {
        "vocab_size": 32_000,
        "hidden_size": 1024,
        "num_hidden_layers": 24,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "intermediate_size": 3584,
    },
}


def save_model(folder: Path, family: str, task: str, *, full_size: bool) -> None:
    """With random weights. The family `boundary` is a GLiNER2 checkpoint of that architecture, on BERT."""
    model_type = "bert" if family == "boundary" else family
    settings = {"vocab_size": 256} | (_FULL_CONFIGS if full_size else _SMALL_CONFIGS)[model_type]
    config = transformers.AutoConfig.for_model(model_type, **_IDS, **settings)
    kinds = {"causal_lm": transformers.AutoModelForCausalLM, "seq2seq": transformers.AutoModelForSeq2SeqLM}
    kinds["preference"] = kinds["causal_lm"]
    torch.manual_seed(0)
    dtype = torch.bfloat16 if full_size and task == "causal_lm" else torch.float32  # As they are published.
    kinds.get(task, transformers.AutoModel).from_config(config, dtype=dtype).save_pretrained(folder)
    template = {"causal_lm": "<s> $A", "preference": "<s> $A", "seq2seq": "$A </s>"}.get(task, "<s> $A </s>")
    _tokenizer(config.vocab_size, template).save_pretrained(folder)
    if task == "extraction":
        from gliner2 import BoundaryExtractor, ExtractorConfig, GLiNER2

        from raytrain.tasks.extraction.boundary.settings import PUBLISHED

        if family == "boundary":
            config = ExtractorConfig(model_name=str(folder), architecture="boundary", boundary_head=PUBLISHED)
            model = BoundaryExtractor(config)
        else:
            model = GLiNER2(ExtractorConfig(model_name=str(folder)))
        # The markers start at the mean embedding, which is 0 here, and a layer norm of 0 magnifies every rounding.
        torch.nn.init.normal_(model.encoder.get_input_embeddings().weight[-10:], std=0.02)
        model.save_pretrained(str(folder))


def _tokenizer(size: int, template: str) -> transformers.PreTrainedTokenizerFast:
    tokens = [*_SPECIAL, *(f"w{number}" for number in range(size - len(_SPECIAL)))]
    tokenizer = Tokenizer(models.WordLevel({token: number for number, token in enumerate(tokens)}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.TemplateProcessing(template, f"{template} $B </s>", [("<s>", 2), ("</s>", 3)])
    roles = dict(zip(["pad_token", "unk_token", "bos_token", "eos_token"], _SPECIAL, strict=True))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **roles)


def generate_rows(task: str, count: int, longest: int) -> list[Row]:
    """Each text has from a quarter of `longest` words up to all of them, and no word twice."""
    random = Random(0)
    texts = (random.sample(range(_WORDS), random.randint(longest // 4, longest)) for _ in range(count))
    return [_row(task, [f"w{number}" for number in text], place) for place, text in enumerate(texts)]


def _row(task: str, words: list[str], place: int) -> Row:
    text, answer = " ".join(words), " ".join(words[: len(words) // 2])
    tagged = {"input": text, "output": {"entities": {"w0": [words[0]], "w1": [" ".join(words[2:4])]}}}
    searched = {"query": answer, "positive": text, "negative": " ".join(words[len(words) // 2 :])}
    return {
        "extraction": tagged,
        "token_classification": tagged,
        "classification": {"text": text, "label": "abc"[place % 3]},
        "regression": {"text": text, "label": place % 5 / 2},
        "multiple_choice": {"context": text, "question": words[0], "choices": words[1:4], "label": place % 3},
        "seq2seq": {"source": text, "target": answer},
        "causal_lm": {"prompt": text, "completion": f" {answer}"},
        "preference": {"prompt": text, "chosen": f" {answer}", "rejected": f" {words[-1]} {words[0]}"},
        "embedding": searched,
        "reranking": searched,
    }[task]
