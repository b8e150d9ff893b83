"""Groups dead letters whose errors differ only in data, such as ids, addresses and names.

An error is split into words, and errors with the same punctuation are compared word by word. At
each position, the words either tell the errors apart or all count as data. So the groups never
overlap, and a group's id is enough to tell whether an error belongs to it.
"""

import hashlib
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

_WORD = re.compile(r"(\w(?:[\w@.:+-]*\w)?)")
_MAX_WORDS = 60
"""The rest of a longer error counts as one word."""
_MAX_PATTERNS = 5_000
_FEW, _MANY = 10, 50
"""Limits on how many different words one position has. Up to `_FEW` may be different causes, and
so may up to `_MANY` if each occurs often. More than that are always data."""

_DIGIT_OR_AT_SIGN = re.compile(r"[0-9@]")
_CODE = re.compile(r"[A-Z]{0,4}-?[0-9][0-9A-Z]{0,4}")
_FAILURE_STATUS = re.compile(r"[45][0-9][0-9]")
_BEFORE_CODE = re.compile(
    r"https?|smtp|(\w*_)?(status|code|errno|error)|exit|signal|sqlstate", re.IGNORECASE
)
_GROUP_ID = re.compile(r"([0-9a-f]{1,40})-[0-9a-f]{16}")

_Parts = tuple[str | None, ...]
"""An error's punctuation at the even positions, and its words between. None stands for any word."""


@dataclass
class ErrorGroup:
    """The dead letters whose errors fit one pattern."""

    parts: _Parts
    count: int
    first_at: float
    last_at: float
    example: str
    """The latest error."""

    @property
    def id(self) -> str:
        return _group_id(self.parts)

    @property
    def varies(self) -> bool:
        return None in self.parts

    @property
    def pattern(self) -> str:
        """The text that the errors share, with # where they differ."""
        return "".join("#" if part is None else part for part in self.parts)


class ErrorGrouper:
    """Takes any number of errors, in bounded memory."""

    def __init__(self) -> None:
        self._seen: dict[_Parts, ErrorGroup] = {}
        self._is_full = False

    def add(self, error: str, at: float) -> None:
        """If there are thousands of groups already, an error that is unlike them is left out."""
        new = ErrorGroup(_split(error), 1, at, at, error)
        if known := self._seen.get(new.parts):
            known.count += 1
            known.first_at, known.last_at = min(known.first_at, at), max(known.last_at, at)
        elif not self._is_full:
            self._seen[new.parts] = new
            if len(self._seen) >= _MAX_PATTERNS:
                self._seen = {group.parts: group for group in self.groups()}
                self._is_full = len(self._seen) > _MAX_PATTERNS / 2

    def groups(self) -> list[ErrorGroup]:
        """The groups, the largest first."""
        by_punctuation = defaultdict(list)
        for each in self._seen.values():
            by_punctuation[each.parts[::2]].append(each)
        groups = [group for alike in by_punctuation.values() for group in _divide(alike, 1)]
        return sorted(groups, key=lambda group: -group.count)


def is_group_id(text: str) -> bool:
    return _GROUP_ID.fullmatch(text) is not None


def is_in_group(error: str, group_id: str) -> bool:
    mask = _GROUP_ID.fullmatch(group_id)
    open_positions = int(mask[1], 16) if mask else 0
    parts = (None if open_positions >> at & 1 else part for at, part in enumerate(_split(error)))
    return _group_id(tuple(parts)) == group_id


def _group_id(parts: _Parts) -> str:
    """A bit mask of the positions that take any word, and a digest of all the rest."""
    mask = sum(1 << at for at, part in enumerate(parts) if part is None)
    return f"{mask:x}-{hashlib.sha256(repr(parts).encode()).hexdigest()[:16]}"


@lru_cache(maxsize=1_024)
def _split(error: str) -> _Parts:
    parts = _WORD.split(error, maxsplit=_MAX_WORDS)
    return (*parts[:-1], "", parts[-1], "") if len(parts) > 2 * _MAX_WORDS else tuple(parts)


def _divide(alike: list[ErrorGroup], start: int) -> Iterator[ErrorGroup]:
    """Divide errors by their words from the position `start` on."""
    for at in range(start, len(alike[0].parts) if len(alike) > 1 else 0, 2):
        by_word = defaultdict(list)
        for each in alike:
            by_word[each.parts[at]].append(each)
        if len(by_word) > 1 and not _is_data(list(by_word), alike, at):
            for part in by_word.values():
                yield from _divide(part, at + 2)
            return
    yield _combine(alike)


def _is_data(choices: list[str | None], alike: list[ErrorGroup], at: int) -> bool:
    """Whether the words at this position are data, and not different causes."""
    words = [word for word in choices if word is not None]
    if len(words) < len(choices) or len(words) > _MANY:
        return True
    is_exception_name = at == 1 and alike[0].parts[2] in (": ", "")
    follows_code_word = at > 1 and _BEFORE_CODE.fullmatch(alike[0].parts[at - 2] or "")
    are_codes = all(map(_CODE.fullmatch, words))
    if is_exception_name or (follows_code_word and are_codes):
        return False
    words_recur = sum(each.count for each in alike) >= 3 * len(words)
    if len(words) > _FEW and not words_recur:
        return True
    are_few_common_codes = are_codes and words_recur and len(words) <= _FEW
    if are_few_common_codes or all(map(_FAILURE_STATUS.fullmatch, words)):
        return False
    return all(map(_DIGIT_OR_AT_SIGN.search, words))


def _combine(alike: Sequence[ErrorGroup]) -> ErrorGroup:
    columns = zip(*(each.parts for each in alike), strict=True)
    latest = max(alike, key=lambda each: each.last_at)
    return ErrorGroup(
        tuple(column[0] if len(set(column)) == 1 else None for column in columns),
        sum(each.count for each in alike),
        min(each.first_at for each in alike),
        latest.last_at,
        latest.example,
    )
