"""Renewing and settling one queue's messages.

SQS counts receives and nothing else. So that the count tells crashes alone, a message that must
come again is replaced by a copy. The copy is always stored first.

In a FIFO queue a copy would lose its place. There the original stays hidden, which keeps its key
waiting, and the copy is a ticket in the retry queue. A ticket carries the original's receipt
handle, and is good only while that is. Whoever ends the ticket deletes the original.
"""

import math
import time
from collections.abc import Mapping, Sequence

from postroad.backends.sqs import codec, layout
from postroad.backends.sqs.aws import Record, size_of
from postroad.backends.sqs.codec import Anchor, Failure, Progress
from postroad.backends.sqs.courier import delayed_entry
from postroad.backends.sqs.failures import is_bad_receipt
from postroad.backends.sqs.holds import Hold
from postroad.backends.sqs.layout import Layout
from postroad.backends.sqs.queues import Queues
from postroad.core.errors import ConfigError
from postroad.core.log import log
from postroad.core.outcomes import Ack, Dead, Outcome, RetryLater
from postroad.core.text import span
from postroad.ports.broker import ConsumerSpec

_SLACK = 0.5
"""On top of the lease, so that a message just received can be handed over unrenewed."""

Ending = Outcome | None
"""None for a message that goes back as it came, without having been handed over."""


class Keeper:
    def __init__(self, queues: Queues, names: Layout, source: ConsumerSpec) -> None:
        if source.lease > layout.MAX_LEASE:
            raise ConfigError(
                f"{source.spec.name} has a lease of {span(source.lease)}, and on SQS the longest is"
                f" {span(layout.MAX_LEASE)}. Shorten it: it is renewed while the handler runs."
            )
        self._queues = queues
        self._spec = source.spec
        self._main = names.main(source.spec)
        self._retry = names.retry(source.spec)
        self._dead = names.dead(source.spec)
        self.visibility = math.ceil(source.lease + _SLACK)

    async def renew(self, holds: Sequence[Hold]) -> None:
        """Afterwards each has a full lease, or is no longer ours."""
        holds = [hold for hold in holds if hold.is_ours and not hold.copied]
        asked_at = time.monotonic()
        # The worker counts on a full lease, and near the end of SQS's 12 hours there is none.
        void = [hold for hold in holds if _left(hold) < self.visibility]
        tickets = [hold for hold in holds if hold.anchor and hold not in void]
        void += await self._pin_originals(tickets)
        _let_go(void)
        await self._delete(self._retry, [hold.handle for hold in void if hold.anchor])
        for name, group in self._by_queue([hold for hold in holds if hold.is_ours]).items():
            answers = await self._queues.hide(name, [(h.handle, self.visibility) for h in group])
            for hold, error in zip(group, answers, strict=True):
                if error is None:
                    hold.expires, hold.is_sure = asked_at + self.visibility, True
                elif is_bad_receipt(error):
                    _let_go([hold])
            _raise_any(answers)

    async def postpone(self, holds: Sequence[Hold]) -> None:
        """They came before their time."""
        tickets = [hold for hold in holds if hold.anchor]
        void = [hold for hold in tickets if _left(hold) < self.visibility]
        naps = [(h.handle, min(math.ceil(h.wait), _left(h))) for h in tickets if h not in void]
        _raise_any(await self._queues.hide(self._retry, naps))
        await self._delete(self._retry, [hold.handle for hold in void])
        await self.settle({hold: None for hold in holds if not hold.anchor})

    async def take_out(self, holds: Sequence[Hold]) -> list[Hold]:
        """Delete them before they run, and return those that are certain to be gone."""
        answers = await self._queues.delete(self._main, [hold.handle for hold in holds])
        gone = [hold for hold, error in zip(holds, answers, strict=True) if error is None]
        for hold in gone:
            hold.expires, hold.delivery.receipt, hold.delivery.crashes = math.inf, None, 0
        if not gone:
            _raise_any(answers)
        return gone

    async def settle(self, endings: Mapping[Hold, Ending]) -> None:
        """Each that is settled is no longer ours, so after an error it is safe to repeat."""
        endings = {hold: ending for hold, ending in endings.items() if hold.is_ours}
        refusals = await self._copy(endings)
        ready = [
            h for h, end in endings.items() if h.is_ours and (h.copied or isinstance(end, Ack))
        ]
        finished = {hold for hold in ready if isinstance(endings[hold], Ack | Dead)}
        if self._spec.ordered:
            originals = [hold for hold in ready if not hold.anchor and hold not in finished]
            await self._pin_originals(originals)
            _let_go(originals)
            # Before its ticket: without that, nothing would delete the original for hours.
            await self._delete(self._main, [h.anchor.handle for h in finished if h.anchor])
        _let_go([hold for hold in ready if hold.delivery.receipt is None])
        for name, group in self._by_queue([hold for hold in ready if hold.is_ours]).items():
            await self._delete(name, [hold.handle for hold in group])
            _let_go(group)
        _raise_any(refusals, excused=False)

    async def _copy(self, endings: Mapping[Hold, Ending]) -> list[Exception | None]:
        copies: dict[str, dict[Hold, Record]] = {}
        for hold, ending in endings.items():
            if not hold.copied and not isinstance(ending, Ack):
                name, entry = self._successor(hold, ending)
                if size_of(entry) <= layout.MAX_MESSAGE_BYTES:
                    copies.setdefault(name, {})[hold] = entry
                else:  # Only another producer's can be so large.
                    log.error(
                        "%s in %s is too large to copy, and stays", hold.message_id, self._main
                    )
                    _let_go([hold])
        refusals = []
        for name, entries in copies.items():
            answers = await self._queues.send(name, list(entries.values()))
            for hold, error in zip(entries, answers, strict=True):
                hold.copied = error is None
            refusals += answers
        return refusals

    def _successor(self, hold: Hold, ending: Ending) -> tuple[str, Record]:
        assert not isinstance(ending, Ack)
        delivery = hold.delivery
        if isinstance(ending, Dead):
            failure = Failure(ending.error, ending.traceback, ending.attempts, time.time())
            return self._dead, codec.to_entry(delivery.envelope, Progress(failure=failure))
        if isinstance(ending, RetryLater):
            state = delivery.attempt + 1, 0, False
        else:
            state = delivery.attempt, delivery.crashes, delivery.redelivered or ending is not None
        delay = max(hold.wait if ending is None else ending.delay, 0)
        if not self._spec.ordered:
            return self._main, delayed_entry(delivery.envelope, Progress(*state), delay)
        anchor = _anchor_of(hold)
        ticket = codec.to_entry(delivery.envelope, Progress(*state, wait=delay, anchor=anchor))
        return self._retry, ticket | {
            # If a crash leaves two tickets for one original, they cannot run side by side.
            "MessageGroupId": layout.digest(anchor.handle),
            "MessageDeduplicationId": layout.digest(hold.handle),
        }

    async def _pin_originals(self, holds: Sequence[Hold]) -> list[Hold]:
        """Hide the originals for as long as SQS allows. Return the holds whose original is lost."""
        spells = [(_anchor_of(hold).handle, max(_left(hold), 0)) for hold in holds]
        answers = await self._queues.hide(self._main, spells)
        _raise_any(answers)
        return [hold for hold, error in zip(holds, answers, strict=True) if error]

    async def _delete(self, name: str, handles: Sequence[str]) -> None:
        _raise_any(await self._queues.delete(name, handles))

    def _by_queue(self, holds: Sequence[Hold]) -> dict[str, list[Hold]]:
        return {
            self._main: [hold for hold in holds if not hold.anchor],
            self._retry: [hold for hold in holds if hold.anchor],
        }


def _anchor_of(hold: Hold) -> Anchor:
    return hold.anchor or Anchor(hold.handle, hold.until)


def _left(hold: Hold) -> int:
    return int(hold.until - time.time())


def _let_go(holds: Sequence[Hold]) -> None:
    for hold in holds:
        hold.expires = -math.inf


def _raise_any(answers: Sequence[Exception | None], *, excused: bool = True) -> None:
    """A bad receipt is `excused`: its message is no longer ours, and nothing is left to do."""
    for error in answers:
        if error and not (excused and is_bad_receipt(error)):
            raise error
