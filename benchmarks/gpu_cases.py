"""The cases of `gpu_check`, in the order in which they run."""

from dataclasses import dataclass, field

_PACKAGES = {
    "extraction": ["gliner2"],
    "seq2seq": ["sacrebleu", "sentencepiece", "tree_sitter", "tree_sitter_javascript"],
}


@dataclass(frozen=True)
class Case:
    name: str
    task: str
    family: str
    """Of the model."""
    precision: str
    values: dict[str, object] = field(default_factory=dict)
    """More keys of the job."""
    measured: bool = False
    """Whether a model of full size is measured. Otherwise a small one is compared with the CPU."""
    memory_tolerance: float | None = None
    """How far `check`'s estimate may be from the peak, if that is checked."""
    loss_tolerance: float | None = None
    """In place of the precision's own."""

    @property
    def packages(self) -> list[str]:
        """Those that it needs, and that a machine may lack."""
        return _PACKAGES.get(self.task, []) + ["peft"] * ("train.lora.rank" in self.values)


_LORA = {"train.lora.rank": 16}
_FSDP = {"scaling.strategy": "fsdp"}
_WRITES = {"seq2seq.max_new_tokens": 4}
_NEW = {"seq2seq.width": 64, "seq2seq.encoder_layers": 1, "seq2seq.decoder_layers": 1} | _WRITES
_NEW |= {"seq2seq.tokenizer.kind": "whitespace", "seq2seq.beams": 2}
# At such rates, a pass that uses an LSTM's earlier weights is far off within a few steps.
_LSTM = _NEW | {"train.encoder_lr": 1e-2, "train.head_lr": 1e-2}
_ANSWERS = {"causal_lm.generate": True, "causal_lm.max_new_tokens": 4}
_IN_PASSES = {"train.max_tokens": 48}  # So that gradients are cached.
_AS_GLINER2 = {"extraction.like_gliner2": True, "extraction.unlisted": "unknown", "extraction.augment.enabled": False}

CASES = [
    Case("extraction", "extraction", "deberta-v2", "bf16"),
    Case("extraction-fp16", "extraction", "bert", "fp16"),
    Case("boundary", "extraction", "boundary", "fp32"),
    Case("tagging", "token_classification", "modernbert", "bf16"),
    Case("classification", "classification", "bert", "fp32"),
    Case("classification-fp16", "classification", "bert", "fp16"),
    Case("regression", "regression", "bert", "bf16"),
    Case("multiple-choice", "multiple_choice", "bert", "bf16"),
    Case("t5", "seq2seq", "t5", "bf16", _WRITES),
    Case("transformer", "seq2seq", "transformer", "bf16", _NEW),
    Case("lstm", "seq2seq", "lstm", "bf16", _NEW),
    Case("lstm-fsdp", "seq2seq", "lstm", "fp32", _LSTM | _FSDP, loss_tolerance=3e-3),  # cuDNN uses TF32.
    Case("llama-fsdp", "causal_lm", "llama", "bf16", _ANSWERS | _FSDP),
    Case("llama-lora", "causal_lm", "llama", "bf16", _ANSWERS | _LORA | {"train.half_weights": True}),
    Case("llama-lora-fp16", "causal_lm", "llama", "fp16", _ANSWERS | _LORA),
    Case("qwen3", "causal_lm", "qwen3", "fp16", _ANSWERS),
    Case("gemma3", "causal_lm", "gemma3_text", "bf16", _ANSWERS | {"train.gradient_checkpointing": True}),
    Case("bloom", "causal_lm", "bloom", "fp32", _ANSWERS),
    Case("embedding", "embedding", "bert", "bf16", _IN_PASSES),
    Case("embedding-mined", "embedding", "modernbert", "fp32", {"mining.negatives": 2}),
    Case("reranking", "reranking", "bert", "fp16", _IN_PASSES),
    Case("preference", "preference", "llama", "bf16"),
    Case("preference-lora", "preference", "qwen3", "fp16", _LORA),
    Case("llama-lora-size", "causal_lm", "llama", "bf16", _ANSWERS | _LORA, measured=True, memory_tolerance=0.15),
    Case("extraction-size", "extraction", "bert", "bf16", _AS_GLINER2, measured=True),
    Case("boundary-size", "extraction", "boundary", "bf16", _AS_GLINER2, measured=True),
    Case("tagging-size", "token_classification", "bert", "bf16", measured=True),
    Case("classification-size", "classification", "bert", "bf16", measured=True),
    Case("regression-size", "regression", "bert", "bf16", measured=True),
    Case("multiple-choice-size", "multiple_choice", "bert", "bf16", measured=True),
    Case("t5-size", "seq2seq", "t5", "bf16", _WRITES, measured=True),
]
