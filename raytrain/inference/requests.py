"""From the body of a request to rows. Whatever is wrong with it is raised as an HTTP status."""

import asyncio
import json
import re
from collections.abc import Iterator

import orjson
from fastapi import HTTPException, Request
from starlette.requests import ClientDisconnect

from raytrain.data.inputs import Line

SECONDS_TO_SEND = 30.0
"""A client has this long for a request's headers, and as long again for its body."""
GENERATION_OPTIONS = frozenset(
    "max_tokens max_new_tokens max_completion_tokens max_length min_new_tokens temperature top_p top_k min_p do_sample "
    "num_beams repetition_penalty frequency_penalty presence_penalty stop stream logprobs logit_bias response_format "
    "tool_choice generation_config parameters".split()
)
"""Clients of other servers send these, and would take an answer for a sign that they were obeyed."""
_BETWEEN_ITEMS = re.compile(r"[\s,]*")


async def read_body(request: Request, most_bytes: int) -> bytes:
    """Reads no further than the limit, whatever length the request declares."""
    body = bytearray()
    try:
        async with asyncio.timeout(SECONDS_TO_SEND):
            async for part in request.stream():
                body += part
                if len(body) > most_bytes:
                    raise HTTPException(413, f"the body has more than {most_bytes:,} bytes; --max-bytes sets that")
    except ClientDisconnect:
        raise HTTPException(400, "the body was cut short") from None
    except TimeoutError:
        cause = f"the body did not arrive within {SECONDS_TO_SEND:g} seconds"
        raise HTTPException(408, cause, {"Connection": "close"}) from None
    return bytes(body)


def read_lines(body: bytes, most_rows: int, *, generates: bool) -> tuple[list[Line], bool]:
    """Also tells whether the body was a list."""
    try:
        given = orjson.loads(body)
        items = given if isinstance(given, list) else [given]
        if len(items) > most_rows:
            raise HTTPException(413, f"the list has {len(items):,} rows, and a request may have {most_rows:,}")
        written = list(_as_written(body.decode(), len(items))) if items is given else [body]
    except (orjson.JSONDecodeError, RecursionError) as error:
        raise HTTPException(400, f"the body cannot be read as JSON: {error}") from None
    lines = []
    for number, (item, row) in enumerate(zip(items, written, strict=True), 1):
        place = f"row {number}" if items is given else "the row"
        if generates and isinstance(item, dict) and (options := sorted(GENERATION_OPTIONS & item.keys())):
            raise HTTPException(
                422,
                f"{place}: a request cannot set {', '.join(options)}. This server generates as the model was tested; "
                "job keys such as max_new_tokens change that when it starts",
            )
        lines.append(Line(place, item if isinstance(item, str) else row))
    return lines, items is given


def _as_written(text: str, count: int) -> Iterator[bytes]:
    """Cuts a valid list into its items. Written anew, they would lose a long number's digits, or a repeated key."""
    decoder, end = json.JSONDecoder(parse_int=str), text.index("[") + 1
    for _ in range(count):
        gap = _BETWEEN_ITEMS.match(text, end)
        _, end = decoder.raw_decode(text, start := gap.end() if gap else end)
        yield text[start:end].encode()
