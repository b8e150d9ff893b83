"""Splits a file into JSON documents: JSON Lines, an array, or objects as jq prints them."""

import json
import re
from collections.abc import Iterator

from postroad.core.envelope import MAX_DEPTH
from postroad.core.errors import InvalidPayload
from postroad.core.text import brief

_SPACE = re.compile(r"[\s\ufeff]*")  # Concatenated files can have a BOM in the middle.


def _reject_constant(constant: str) -> None:
    raise ValueError(f"{constant} is not JSON; write null or a string")


def _reject_duplicate_fields(pairs: list[tuple[str, object]]) -> None:
    seen = set()
    for name, _ in pairs:
        if name in seen:
            raise ValueError(f"the field {brief(name)} is given twice; keep one")
        seen.add(name)


# This decoder only validates. Each document is sent as its original text.
_decoder = json.JSONDecoder(
    parse_constant=_reject_constant,
    parse_int=str,
    parse_float=str,
    object_pairs_hook=_reject_duplicate_fields,
)


def decode(data: bytes) -> str:
    """Decode UTF-8, UTF-16 or UTF-32, with or without a byte order mark (BOM)."""
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InvalidPayload(
            f"line {line}: the byte {data[error.start]:#04x} is not UTF-8. Save the file as UTF-8."
        ) from None


def split(text: str) -> Iterator[tuple[int, str]]:
    """Yield each document's first line number and its text."""
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    line, counted_to = 1, 0
    for start, end in _spans(text):
        line, counted_to = line + text.count("\n", counted_to, start), start
        yield line, text[start:end]


def _spans(text: str) -> Iterator[tuple[int, int]]:
    """Yield where each document starts and ends. The items of a top-level array are documents."""
    at = _skip_space(text, 0)
    while at < len(text):
        if text[at] != "[":
            end = _end_of_value(text, at)
            yield at, end
            at = _skip_space(text, end)
            continue
        at = _skip_space(text, at + 1)
        more = not text.startswith("]", at)
        while more:
            end = _end_of_value(text, at)
            yield at, end
            at = _skip_space(text, end)
            if more := text.startswith(",", at):
                at = _skip_space(text, at + 1)
        if not text.startswith("]", at):
            raise _syntax_error(text, at, at, "expected ',' or the ']' that ends the array")
        at = _skip_space(text, at + 1)


def _skip_space(text: str, at: int) -> int:
    return at + len(_SPACE.match(text, at)[0])  # type: ignore[index]


def _end_of_value(text: str, start: int) -> int:
    try:
        return _decoder.raw_decode(text, start)[1]
    except json.JSONDecodeError as error:
        problem = error.msg.removesuffix(" at").removesuffix(" starting")
        raise _syntax_error(text, start, error.pos, problem[0].lower() + problem[1:]) from None
    except ValueError as error:
        raise _syntax_error(text, start, start, str(error)) from None
    except RecursionError:
        raise _syntax_error(text, start, start, f"it nests more than {MAX_DEPTH} deep") from None


def _syntax_error(text: str, start: int, at: int, problem: str) -> InvalidPayload:
    """Describe a problem at the offset `at`, in the document that begins at `start`."""
    # The parser notices an unfinished line only on the next one. Point at the unfinished line.
    before = text[start:at].rstrip()
    if before and (at >= len(text) or (text[at] == "{" and "\n" in text[start + len(before) : at])):
        at = start + len(before)
    if text.startswith(("//", "/*", "#", "```"), at):
        problem = "JSON has no comments or code fences"
    elif text.startswith(("]", "}"), at) and text[:at].rstrip().endswith(","):
        problem = "JSON allows no comma before a closing bracket"
    first, line = text.count("\n", 0, start) + 1, text.count("\n", 0, at) + 1
    begins = text.rfind("\n", 0, at) + 1
    shown = text[begins : at + 40].partition("\n")[0].strip()
    within = f", in the value that starts on line {first}" if first != line else ""
    return InvalidPayload(
        f"line {line}, column {at - begins + 1}{within}: {problem}, at {brief(shown)}. Give JSON"
        " objects, one per line or in an array."
    )
