"""One page of a long list."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

T = TypeVar("T")

PAGE_SIZE = 50


@dataclass
class ListPage(Generic[T]):
    """The rows of the page with this number, which counts from 1."""

    rows: Sequence[T]
    number: int
    has_more: bool
    total: int | None = None

    @classmethod
    def of(cls, rows: Sequence[T], number: int) -> "ListPage[T]":
        """Cut a page from a whole list. If the list has become too short, take its last page."""
        number = min(number, max((len(rows) - 1) // PAGE_SIZE + 1, 1))
        end = number * PAGE_SIZE
        return cls(rows[end - PAGE_SIZE : end], number, end < len(rows), len(rows))

    @property
    def offset(self) -> int:
        return (self.number - 1) * PAGE_SIZE
