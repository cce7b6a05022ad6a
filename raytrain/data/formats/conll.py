"""CoNLL: a token and its tag on each line, and a blank line between sentences."""

import re
from itertools import groupby

from raytrain.data.formats.jsonl import MOST_LINE_BYTES, TOO_LONG
from raytrain.data.formats.text import Fault, Rows, lines_of
from raytrain.errors import UserError
from raytrain.storage.paths import AnyPath

_TAG = re.compile(r"O|[BIESLUM][-_].+")
_COMMENT = re.compile(r"# \S+ .*|#\s.*=.*")


def read_conll(path: AnyPath) -> Rows:
    """The token is a line's first column, and the tag its last."""
    lines = ((number, line.strip(" \t\r\n")) for number, line in enumerate(lines_of(path), 1))
    for is_sentence, sentence in groupby(lines, lambda each: bool(each[1]) and not each[1].startswith("-DOCSTART-")):
        first, size, tokens, tags, fault = 0, 0, [], [], None
        for number, line in sentence if is_sentence else ():
            if (size := size + len(line)) > MOST_LINE_BYTES:
                raise UserError(f"{path}:{first}: {TOO_LONG}")
            columns = line.split("\t") if "\t" in line else line.split(" ")
            if len(columns) > 1 and _TAG.fullmatch(columns[-1]):
                first = first or number
                tokens.append(columns[0])
                tags.append(columns[-1])
            elif tokens or not _COMMENT.fullmatch(line):
                fault = fault or (number, Fault("a token and a tag such as O or B-person should be on the line", line))
        if fault or tokens:
            yield fault or (first, {"tokens": tokens, "tags": tags})
