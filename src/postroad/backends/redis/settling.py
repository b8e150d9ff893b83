"""Turning the outcomes of deliveries into script calls."""

from collections.abc import Iterator, Sequence

import msgspec
from msgspec import Struct

from postroad.backends.redis.entries import StoredFailure, to_counters, to_meta
from postroad.backends.redis.scripts import ScriptCall, milliseconds
from postroad.core.outcomes import Ack, Dead, Outcome, Release, RetryLater


class RedisReceipt(Struct, gc=False):
    """Identifies a held message: its claim, its stream entry, and its lane (empty if none)."""

    claim: str
    id: str
    lane: str


def to_calls(outcomes: Sequence[Outcome]) -> Iterator[ScriptCall]:
    """Yield a call for each dead letter. Acks and requeues take one call for each claim."""
    acks: dict[tuple[str, str], list[RedisReceipt]] = {}
    moves: dict[tuple[str, str], list[dict[str, object]]] = {}
    for outcome in outcomes:
        queue, receipt = outcome.delivery.queue, outcome.delivery.receipt
        if isinstance(outcome, Dead):
            yield _to_dead_letter(outcome)
        elif receipt is None:
            continue
        elif isinstance(outcome, Ack):
            acks.setdefault((queue, receipt.claim), []).append(receipt)
        else:
            moves.setdefault((queue, receipt.claim), []).append(_move(outcome))
    for (queue, claim), receipts in acks.items():
        unkeyed = [receipt.id for receipt in receipts if not receipt.lane]
        lanes = {receipt.id: receipt.lane for receipt in receipts if receipt.lane}
        yield ScriptCall("ack", queue=queue, claim=claim, unkeyed=unkeyed, lanes=lanes)
    for (queue, claim), of_claim in moves.items():
        yield ScriptCall("requeue", queue=queue, claim=claim, moves=of_claim)


def _move(outcome: RetryLater | Release) -> dict[str, object]:
    """A retry goes to the back of the queue, and a released message goes to the front."""
    delivery = outcome.delivery
    if isinstance(outcome, RetryLater):
        stream, marks = "back", to_counters(outcome.next_attempt, 0, redelivered=False)
    else:
        stream, marks = "front", to_counters(delivery.attempt, delivery.crashes, redelivered=True)
    delay = milliseconds(outcome.delay)
    return {"id": delivery.receipt.id, "stream": stream, "marks": marks, "delay": delay}


def _to_dead_letter(dead: Dead) -> ScriptCall:
    delivery, envelope = dead.delivery, dead.delivery.envelope
    failure = msgspec.json.encode(StoredFailure(dead.error, dead.traceback, dead.attempts))
    receipt = msgspec.structs.asdict(delivery.receipt) if delivery.receipt else {}
    return ScriptCall(
        "dead_letter", to_meta(envelope), envelope.body, failure, queue=delivery.queue, **receipt
    )
