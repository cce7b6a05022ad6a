"""Varying the code in a training row."""

from random import Random

from raytrain.job import CodeAugment
from raytrain.tasks.seq2seq.javascript import Function


def cannot_parse(code: str, language: str | None, rates: CodeAugment) -> bool:
    """Whether an augmentation that needs a parse is on, and must pass this code by."""
    return bool(rates.insert_variable or rates.rename_variables) and not _parse(code, language)


def vary(code: str, language: str | None, rates: CodeAugment, random: Random) -> str:
    inserts, renames, samples = (
        random.random() < rate for rate in (rates.insert_variable, rates.rename_variables, rates.sample_lines)
    )
    if (inserts or renames) and (function := _parse(code, language)):
        edits = function.declaration(random) if inserts else []
        code = function.edited(edits + (function.renamings(random) if renames else []))
    if samples:  # Last, as what is left need not parse.
        first, *others = code.split("\n")
        code = "\n".join([first, *(line for line in others if random.random() < rates.lines_kept)])
    return code


def _parse(code: str, language: str | None) -> Function | None:
    return Function.parse(code) if (language or "javascript").lower() in ("javascript", "js") else None
