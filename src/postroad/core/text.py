"""Turning users' values and errors into text that is safe to store and to show."""

import re
import reprlib
import traceback

import msgspec

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_LEFT_RAW_BY_JSON = re.compile(r"[\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
_UNSTORABLE = re.compile(r"[\x00\ud800-\udfff]")

_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = 80


def brief(value: object) -> str:
    """A repr that is short enough for an error message."""
    return _brief.repr(value)


def one_line(text: str) -> str:
    """Escape every character that a terminal would act on, line breaks included."""
    return _CONTROL.sub(_escape, text)


def printable(text: str) -> str:
    """Escape every character that a terminal would act on, except line breaks."""
    return "\n".join(map(one_line, text.split("\n")))


def counted(count: int, noun: str) -> str:
    """A count with its noun, such as "1 attempt" or "2 attempts"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def span(seconds: float) -> str:
    """A duration as short text for people, such as "250 ms" or "3 h"."""
    for unit, length in (("d", 86_400), ("h", 3_600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.0f} {unit}"
    amount, unit = (seconds, "s") if seconds >= 1 else (seconds * 1_000, "ms")
    return f"{amount:.{0 if amount >= 10 or amount == 0 else 1 if amount >= 0.1 else 2}f} {unit}"


def to_json(value: object, indent: int = 2) -> str:
    """JSON for display, with every character escaped that a terminal would act on."""
    text = msgspec.json.format(msgspec.json.encode(value), indent=indent).decode()
    return _LEFT_RAW_BY_JSON.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def summarise(error: BaseException) -> str:
    """An exception's class and text. For an exception group, this includes its members."""
    summary = _class_and_text(error)
    if isinstance(error, BaseExceptionGroup):
        summary += f": {'; '.join(dict.fromkeys(map(_class_and_text, leaves_of(error)[:10])))}"
    return storable(summary, 2_000)


def leaves_of(error: BaseException) -> list[BaseException]:
    """The exceptions inside an exception group, however nested, or else the exception itself."""
    # Groups can be nested more deeply than Python can recurse.
    leaves, unvisited = [], [error]
    while unvisited:
        each = unvisited.pop()
        if isinstance(each, BaseExceptionGroup):
            unvisited += reversed(each.exceptions)
        else:
            leaves.append(each)
    return leaves


def format_traceback(error: BaseException) -> str:
    try:
        lines = traceback.format_exception(error)
    except BaseException:  # Formatting reads attributes that the exception's class may override.
        lines = [*traceback.format_tb(error.__traceback__), summarise(error)]
    return storable("".join(lines), 16_000)


def _class_and_text(error: BaseException) -> str:
    name = type(error).__name__
    try:
        text = str(error)
        return f"{name}: {text}" if text else name
    except BaseException:
        return f"{name}: <its text cannot be shown>"


def storable(text: str, limit: int) -> str:
    """Shorten text to about `limit` characters, and escape those that a database would refuse."""
    if len(text) > limit:
        text = f"{text[: limit // 2]} [...] {text[-limit // 2 :]}"
    return _UNSTORABLE.sub(_escape, text)


def _escape(match: re.Match[str]) -> str:
    return match[0].encode("unicode_escape").decode()
