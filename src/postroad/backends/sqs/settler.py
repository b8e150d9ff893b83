"""Renewing and settling the messages of one queue.

SQS records how often a message was received, and nothing else about it. We want that count to mean
crashes only. So a message that must be delivered again is replaced by a copy, which carries its
attempt number. The copy is always stored before the message is deleted.

In a FIFO queue, a copy would go behind the later messages of its key. So there the original stays
hidden, which blocks its key, and a *retry copy* goes to a separate retry queue. The retry copy
carries the original's receipt handle, and is valid only as long as that handle is. The worker that
acks or dead-letters the retry copy also deletes the original.
"""

import math
import time
from collections.abc import Mapping, Sequence

from postroad.backends.sqs import codec, layout
from postroad.backends.sqs.aws import AWSDict, size_of
from postroad.backends.sqs.codec import DeadLetterReason, DeliveryState, OriginalReceipt
from postroad.backends.sqs.errors import is_bad_receipt
from postroad.backends.sqs.layout import SQSNames
from postroad.backends.sqs.queues import SQSQueues
from postroad.backends.sqs.received import ReceivedMessage
from postroad.backends.sqs.sender import standard_entry
from postroad.core.errors import ConfigError
from postroad.core.log import log
from postroad.core.outcomes import Ack, Dead, Outcome, RetryLater
from postroad.core.text import span
from postroad.ports.broker import ConsumerSpec

_LEASE_MARGIN = 0.5
"""Added to the lease, so that a message can go to the worker without being renewed first."""

Outcomes = Mapping[ReceivedMessage, Outcome | None]
"""None stands for a message that goes back unchanged, because the worker never saw it."""


class SQSSettler:
    """Turns a worker's renewals and outcomes into sends, deletes and visibility changes."""

    def __init__(self, queues: SQSQueues, names: SQSNames, source: ConsumerSpec) -> None:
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
        self.visibility = math.ceil(source.lease + _LEASE_MARGIN)

    async def renew(self, messages: Sequence[ReceivedMessage]) -> None:
        """Give each message a full lease, or disown it if that is not possible."""
        messages = [m for m in messages if m.is_ours and not m.is_copied]
        requested_at = time.monotonic()
        # The worker relies on a full lease, which does not fit near the end of SQS's 12 hours.
        lost = [m for m in messages if m.hold_left < self.visibility]
        lost += await self._hide_originals([m for m in messages if m.original and m not in lost])
        _disown(lost)
        await self._delete(self._retry, [m.handle for m in lost if m.original])
        for name, group in self._ours_by_queue(messages).items():
            errors = await self._queues.hide(name, [(m.handle, self.visibility) for m in group])
            for message, error in zip(group, errors, strict=True):
                if error is None:
                    message.visible_at, message.is_estimate = requested_at + self.visibility, False
                elif is_bad_receipt(error):
                    message.disown()
            _raise_unless_bad_receipt(errors)

    async def postpone(self, messages: Sequence[ReceivedMessage]) -> None:
        """Put back messages that are not due yet. A retry copy is hidden, and any other resent."""
        retries = [m for m in messages if m.original]
        expired = [m for m in retries if m.hold_left < self.visibility]
        timeouts = [
            (m.handle, min(math.ceil(m.due_in), m.hold_left)) for m in retries if m not in expired
        ]
        _raise_unless_bad_receipt(await self._queues.hide(self._retry, timeouts))
        await self._delete(self._retry, [m.handle for m in expired])
        await self.settle({m: None for m in messages if not m.original})

    async def ack_first(self, messages: Sequence[ReceivedMessage]) -> list[ReceivedMessage]:
        """Delete messages before they run, and return those whose delete was confirmed."""
        errors = await self._queues.delete(self._main, [m.handle for m in messages])
        deleted = [m for m, error in zip(messages, errors, strict=True) if error is None]
        for message in deleted:
            message.visible_at = math.inf
            message.delivery.receipt, message.delivery.crashes = None, 0
        if not deleted:
            _raise_unless_bad_receipt(errors)
        return deleted

    async def settle(self, outcomes: Outcomes) -> None:
        """Apply the outcomes. A settled message is disowned, so a failed call can be repeated."""
        outcomes = {m: outcome for m, outcome in outcomes.items() if m.is_ours}
        copy_errors = await self._store_copies(outcomes)
        ready = [m for m in outcomes if m.is_ours and (m.is_copied or isinstance(outcomes[m], Ack))]
        finished = {m for m in ready if isinstance(outcomes[m], Ack | Dead)}
        if self._spec.ordered:
            originals = [m for m in ready if not m.original and m not in finished]
            await self._hide_originals(originals)
            _disown(originals)
            # Delete an original before its retry copy. In the other order, a crash in between
            # would leave the original blocking its key for hours.
            await self._delete(self._main, [m.original.handle for m in finished if m.original])
        _disown([m for m in ready if m.delivery.receipt is None])  # `ack_first` deleted these.
        for name, group in self._ours_by_queue(ready).items():
            await self._delete(name, [m.handle for m in group])
            _disown(group)
        if copy_errors:
            raise copy_errors[0]

    async def _store_copies(self, outcomes: Outcomes) -> list[Exception]:
        """Send a copy of each message that is not acked, and return the errors."""
        copies: dict[str, dict[ReceivedMessage, AWSDict]] = {}
        for message, outcome in outcomes.items():
            if message.is_copied or isinstance(outcome, Ack):
                continue
            name, entry = self._build_copy(message, outcome)
            if size_of(entry) <= layout.MAX_MESSAGE_BYTES:
                copies.setdefault(name, {})[message] = entry
            else:  # Only a message from another producer can be this large.
                log.error(
                    "%s in %s is too large to copy, and stays", message.message_id, self._main
                )
                message.disown()
        failures: list[Exception] = []
        for name, entries in copies.items():
            errors = await self._queues.send(name, list(entries.values()))
            for message, error in zip(entries, errors, strict=True):
                message.is_copied = error is None
            failures += filter(None, errors)
        return failures

    def _build_copy(self, message: ReceivedMessage, outcome: Outcome | None) -> tuple[str, AWSDict]:
        """Return the name of the SQS queue that the copy goes to, and the entry to send."""
        assert not isinstance(outcome, Ack)
        delivery = message.delivery
        if isinstance(outcome, Dead):
            reason = DeadLetterReason(
                outcome.error, outcome.traceback, outcome.attempts, time.time()
            )
            return self._dead, codec.to_entry(delivery.envelope, DeliveryState(failure=reason))
        if isinstance(outcome, RetryLater):
            counts = outcome.next_attempt, 0, False
        else:
            counts = delivery.attempt, delivery.crashes, delivery.redelivered or outcome is not None
        delay = max(message.due_in if outcome is None else outcome.delay, 0)
        if not self._spec.ordered:
            return self._main, standard_entry(delivery.envelope, DeliveryState(*counts), delay)
        original = _original_of(message)
        state = DeliveryState(*counts, wait=delay, anchor=original)
        return self._retry, codec.to_entry(delivery.envelope, state) | {
            # A crash can leave two copies of one original. Sharing a group, they never run at once.
            "MessageGroupId": layout.digest(original.handle),
            "MessageDeduplicationId": layout.digest(message.handle),
        }

    async def _hide_originals(self, messages: Sequence[ReceivedMessage]) -> list[ReceivedMessage]:
        """Hide each original as long as SQS allows. Return the messages whose original is lost."""
        timeouts = [(_original_of(m).handle, max(m.hold_left, 0)) for m in messages]
        errors = await self._queues.hide(self._main, timeouts)
        _raise_unless_bad_receipt(errors)
        return [m for m, error in zip(messages, errors, strict=True) if error]

    async def _delete(self, name: str, handles: Sequence[str]) -> None:
        _raise_unless_bad_receipt(await self._queues.delete(name, handles))

    def _ours_by_queue(
        self, messages: Sequence[ReceivedMessage]
    ) -> dict[str, list[ReceivedMessage]]:
        ours = [m for m in messages if m.is_ours]
        return {
            self._main: [m for m in ours if not m.original],
            self._retry: [m for m in ours if m.original],
        }


def _original_of(message: ReceivedMessage) -> OriginalReceipt:
    """The receipt of a retry copy's original. Any other message is its own original."""
    return message.original or OriginalReceipt(message.handle, message.hold_until)


def _disown(messages: Sequence[ReceivedMessage]) -> None:
    for message in messages:
        message.disown()


def _raise_unless_bad_receipt(errors: Sequence[Exception | None]) -> None:
    """A bad receipt means that the message is no longer ours, so nothing is left to do for it."""
    for error in errors:
        if error and not is_bad_receipt(error):
            raise error
