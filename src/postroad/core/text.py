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
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def span(seconds: float) -> str:
    """A duration, to two or three digits."""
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
    try:
        detail = str(error)
    except BaseException:
        detail = "<its text cannot be shown>"
    name = type(error).__name__
    return _storable(f"{name}: {detail}" if detail else name, 2_000)


def format_traceback(error: BaseException) -> str:
    return _storable("".join(traceback.format_exception(error)), 16_000)


def _storable(text: str, limit: int) -> str:
    if len(text) > limit:
        text = f"{text[: limit // 2]} [...] {text[-limit // 2 :]}"
    return _UNSTORABLE.sub(_escape, text)


def _escape(match: re.Match[str]) -> str:
    return match[0].encode("unicode_escape").decode()
