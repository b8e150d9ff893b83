"""Dead letters grouped by their error. Reading many takes a while, so the result is kept."""

import asyncio
import hashlib
import re
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache

from msgspec.structs import replace

from postroad.admin.dead_letters import Selection, visit
from postroad.client.connections import BrokerConnection
from postroad.core.envelope import DeadLetter
from postroad.core.specs import QueueSpec

MOST_GROUPS = 100
PREVIEW_BYTES = 200
_MOST_SAMPLES = 20
_MOST_SURVEYS = 16
_PATIENCE = 1.5
_KEPT_TIMES_COST = 20

_VARYING = re.compile(r"\b[0-9a-fA-F-]{16,}\b|\b0x[0-9a-fA-F]+|[0-9]+(?:[.,][0-9]+)*")


@dataclass
class Group:
    id: str
    pattern: str
    first_at: float
    last_at: float = 0
    count: int = 0
    samples: deque[DeadLetter] = field(default_factory=lambda: deque(maxlen=_MOST_SAMPLES))
    """The latest, with only the start of their bodies."""


@dataclass
class Survey:
    started_at: float
    count: int = 0
    groups: dict[str, Group] = field(default_factory=dict)
    """For the first errors met. If their counts fall short of `count`, there are more."""
    took: float | None = None
    """None until it has read them all."""

    def see(self, letters: list[DeadLetter]) -> None:
        self.count += len(letters)
        for letter in letters:
            group_id, pattern = _classify(letter.error)
            if group_id not in self.groups and len(self.groups) < MOST_GROUPS:
                self.groups[group_id] = Group(group_id, pattern, letter.failed_at)
            if group := self.groups.get(group_id):
                group.count += 1
                group.last_at = max(group.last_at, letter.failed_at)
                envelope = replace(letter.envelope, body=letter.envelope.body[:PREVIEW_BYTES])
                group.samples.append(replace(letter, envelope=envelope, traceback="", receipt=None))


class Surveyor:
    def __init__(self, connection: BrokerConnection) -> None:
        self._connection = connection
        self._surveys: dict[tuple[str, str], tuple[Survey, asyncio.Task[None]]] = {}

    async def survey(self, queue: QueueSpec, search: str) -> Survey:
        """It may be unfinished. Ask again for more."""
        key = queue.name, search
        if key not in self._surveys or _is_stale(*self._surveys[key]):
            while len(self._surveys) >= _MOST_SURVEYS:
                self._surveys.pop(next(iter(self._surveys)))[1].cancel()
            survey = Survey(time.time())
            self._surveys[key] = survey, asyncio.create_task(self._take(survey, queue, search))
        survey, taking = self._surveys[key]
        await asyncio.wait([taking], timeout=_PATIENCE)
        if taking.done() and not taking.cancelled():
            taking.result()
        # An unfinished one's groups still change, and the caller is on another thread.
        return survey if survey.took is not None else Survey(survey.started_at, survey.count)

    async def forget(self, queue: str) -> None:
        for key in [key for key in self._surveys if key[0] == queue]:
            _, taking = self._surveys.pop(key)
            taking.cancel()
            with suppress(Exception, asyncio.CancelledError):
                await taking

    async def _take(self, survey: Survey, queue: QueueSpec, search: str) -> None:
        await visit(self._connection, queue, select(search=search), survey.see)
        survey.took = time.time() - survey.started_at


def select(*, search: str = "", group: str = "", until: float = float("inf")) -> Selection:
    """Those of a group that failed up to a moment, and have the text somewhere in them."""
    text, raw = search.casefold(), search.encode()

    def is_wanted(letter: DeadLetter) -> bool:
        e = letter.envelope
        return (
            letter.failed_at <= until
            and (not group or _classify(letter.error)[0] == group)
            and (search in (e.id, e.tid, e.key) or text in letter.error.casefold() or raw in e.body)
        )

    return Selection(where=is_wanted)


def _is_stale(survey: Survey, taking: asyncio.Task[None]) -> bool:
    age = time.time() - survey.started_at
    return taking.done() and (survey.took is None or age > _KEPT_TIMES_COST * survey.took)


@lru_cache(maxsize=1_024)
def _classify(error: str) -> tuple[str, str]:
    """Errors that differ only in numbers and ids are one. Returns an id for it, and its text."""
    kind, colon, detail = error.partition(":")
    pattern = f"{kind}{colon}{_VARYING.sub('#', detail)}"
    return hashlib.sha256(pattern.encode()).hexdigest()[:16], pattern
