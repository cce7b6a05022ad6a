"""CodeSearchNet rows: a function's code, with its own name and docstring hidden."""

import re
from typing import Any

from raytrain.errors import RowLeftOut
from raytrain.tasks.fields import read_optional_text, read_text

HIDDEN_NAME = "_NAME_"

# As the original files name them, then as the Hugging Face copy does.
_CODE = ("code", "original_string", "func_code_string", "whole_func_string")
_DOCSTRING = ("docstring", "func_documentation_string")
_REMARK = re.compile(r'""".*?"""|\'\'\'.*?\'\'\'|/\*.*?\*/|(?:^[ \t]*(?://|#)[^\n]*\n)+', re.DOTALL | re.MULTILINE)
_KEY = "data.preset"


def read_function(record: dict[str, Any], *, wants_name: bool) -> tuple[str, str | None]:
    """The code as the model may see it, and the answer if the row has one."""
    code = read_text(record, _field(record, _CODE), _KEY)
    name = read_optional_text(record, "func_name", _KEY)
    name = name and re.split(r"[.:#]", name)[-1]
    docstring = read_optional_text(record, _field(record, _DOCSTRING), _KEY)
    summary = docstring and " ".join(re.split(r"\n\s*(?:\n|@|:\w)", docstring.strip())[0].split())
    answer = name if wants_name else summary
    if answer == "":
        raise RowLeftOut(f"the function has no {'name' if wants_name else 'docstring'}")
    if gist := _letters(summary or docstring or ""):
        code = _REMARK.sub(lambda remark: "" if gist in _letters(remark[0]) else remark[0], code)
    if name:
        code = re.sub(rf"(?<![\w$]){re.escape(name)}(?![\w$])", HIDDEN_NAME, code)
    return code.strip(), answer


def _field(record: dict[str, Any], names: tuple[str, ...]) -> str:
    return next((name for name in names if name in record), names[0])


def _letters(text: str) -> str:
    return re.sub(r"\W+", "", text)
