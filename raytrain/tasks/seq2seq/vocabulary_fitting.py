"""The vocabulary of a model that starts from scratch: read from files, or fitted to the corpus's word counts.

It is kept as JSON with the prepared corpus. The same counts always give the same vocabulary, or a run could not resume.
"""

import base64
import io
import math
from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import repeat
from typing import Any

import sentencepiece
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from raytrain.errors import UserError
from raytrain.job import Job
from raytrain.storage.paths import locate, reason
from raytrain.tasks.seq2seq.vocabulary import END, PAD, UNKNOWN, Pieces, Side, Tokenizers, Vocabulary

SIDES: tuple[Side, Side] = ("source", "target")
_SPELLINGS = {PAD: (PAD, "[PAD]"), END: (END, "[SEP]", "[EOS]", "<eos>"), UNKNOWN: (UNKNOWN, "[UNK]")}
_MOST_WORDS_FED = 2_000_000


def read_files(job: Job) -> dict[Side, bytes]:
    contents = {}
    for side in SIDES:
        if name := getattr(job.seq2seq.tokenizer, f"{side}_file"):
            try:
                contents[side] = locate(name, job.storage_options).read_bytes()
            except OSError as error:
                raise UserError(f"seq2seq.tokenizer.{side}_file: cannot read {name}: {reason(error)}") from None
    return contents


def fit(job: Job, words: Mapping[Side, Counter[str]]) -> dict[str, str]:
    settings, files = job.seq2seq.tokenizer, read_files(job)
    if settings.kind == "sentencepiece":
        model = files.get("source") or _fit_pieces(words["source"] + words["target"], settings.size)
        try:
            Pieces(model, None)
        except (RuntimeError, ValueError, OSError):
            raise UserError(
                f"seq2seq.tokenizer.source_file: {settings.source_file} is no SentencePiece model"
            ) from None
        return {"pieces": base64.b64encode(model).decode()}
    fit_tokens = _commonest if settings.kind == "whitespace" else _fit_word_pieces
    return {
        side: (
            _read(files[side], settings.kind, f"seq2seq.tokenizer.{side}_file")
            if side in files
            else _assemble(fit_tokens(words[side], settings.size), settings.kind)
        ).to_str()
        for side in SIDES
    }


def restore(fitted: Mapping[str, str], job: Job) -> Vocabulary:
    if "pieces" in fitted:
        return Pieces(base64.b64decode(fitted["pieces"]), job.seq2seq.tokenizer.alpha)
    return Tokenizers(*(_for_transformers(Tokenizer.from_str(fitted[side])) for side in SIDES))


def _commonest(words: Counter[str], size: int) -> list[str]:
    ranked = sorted(words.keys() - _SPELLINGS.keys(), key=lambda word: (-words[word], word))
    return [*_SPELLINGS, *ranked][:size]


def _fit_word_pieces(words: Counter[str], size: int) -> list[str]:
    # The trainer numbers the inner letters in no fixed order, and breaks ties by number. Here they come numbered.
    inner = sorted({f"##{letter}" for word in words for letter in word[1:]})
    trainer = trainers.WordPieceTrainer(vocab_size=size, special_tokens=[*_SPELLINGS, *inner], show_progress=False)
    tokenizer = _assemble([], "wordpiece")
    tokenizer.train_from_iterator(_as_text(words), trainer)
    ids = tokenizer.get_vocab()
    return sorted(ids, key=ids.__getitem__)


def _as_text(words: Counter[str]) -> Iterator[str]:
    share = min(_MOST_WORDS_FED / max(words.total(), 1), 1)
    return (" ".join(repeat(word, math.ceil(count * share))) for word, count in words.items())


def _fit_pieces(words: Counter[str], size: int) -> bytes:
    model = io.BytesIO()
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=(f"{word}\t{words[word]}" for word in sorted(words)),
            input_format="tsv",
            model_writer=model,
            vocab_size=size,
            hard_vocab_limit=False,
            character_coverage=0.99995,
            num_threads=1,
            minloglevel=2,
            pad_id=0,
            eos_id=1,
            unk_id=2,
            bos_id=-1,
        )
    except (RuntimeError, ValueError) as error:
        raise UserError(f"seq2seq.tokenizer.size: SentencePiece says: {str(error).rpartition('] ')[2]}") from None
    return model.getvalue()


def _read(content: bytes, kind: str, key: str) -> Any:
    try:
        text = content.decode("utf-8-sig")
        if text.lstrip().startswith("{") and '"model"' in text:
            return Tokenizer.from_str(text)
    except Exception as error:  # noqa: BLE001 - tokenizers raises no narrower class.
        raise UserError(f"{key}: this is neither a tokenizer.json nor a list of tokens: {error}") from None
    return _assemble([line.split()[0] for line in text.split("\n") if line.strip()], kind)


def _assemble(tokens: list[str], kind: str) -> Any:
    ids = {token: index for index, token in enumerate(dict.fromkeys(tokens))}
    special = _special_tokens(ids)
    for token in special.values():
        ids.setdefault(token, len(ids))
    model = models.WordLevel if kind == "whitespace" else models.WordPiece
    tokenizer = Tokenizer(model(ids, unk_token=special[UNKNOWN]))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()  # Alone, so that decoding gives the very text back.
    if kind == "wordpiece":
        tokenizer.decoder = decoders.WordPiece(cleanup=False)
    return tokenizer


def _special_tokens(ids: Mapping[str, int]) -> dict[str, str]:
    return {role: next((name for name in names if name in ids), role) for role, names in _SPELLINGS.items()}


def _for_transformers(tokenizer: Any) -> Any:
    special = _special_tokens(tokenizer.get_vocab())
    tokenizer.add_special_tokens(list(special.values()))
    end = special[END]
    tokenizer.post_processor = processors.TemplateProcessing(f"$A {end}", None, [(end, tokenizer.token_to_id(end))])
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        pad_token=special[PAD],
        eos_token=end,
        unk_token=special[UNKNOWN],
        model_input_names=["input_ids", "attention_mask"],
        clean_up_tokenization_spaces=False,
    )
