"""Outcomes as script calls."""

from collections.abc import Iterator, Sequence

import msgspec
from msgspec import Struct

from postroad.backends.redis.entries import Failure, to_marks, to_meta
from postroad.backends.redis.scripts import Call, milliseconds
from postroad.core.outcomes import Ack, Dead, Outcome, Release, RetryLater


class Receipt(Struct, gc=False):
    claim: str
    id: str
    lane: str


def to_calls(outcomes: Sequence[Outcome]) -> Iterator[Call]:
    acks: dict[tuple[str, str], list[Receipt]] = {}
    moves: dict[tuple[str, str], list[dict[str, object]]] = {}
    for outcome in outcomes:
        queue, receipt = outcome.delivery.queue, outcome.delivery.receipt
        if isinstance(outcome, Dead):
            yield _bury(outcome)
        elif receipt is None:
            continue
        elif isinstance(outcome, Ack):
            acks.setdefault((queue, receipt.claim), []).append(receipt)
        else:
            moves.setdefault((queue, receipt.claim), []).append(_move(outcome))
    for (queue, claim), receipts in acks.items():
        unkeyed = [receipt.id for receipt in receipts if not receipt.lane]
        keyed = [(receipt.id, receipt.lane) for receipt in receipts if receipt.lane]
        yield Call("ack", queue=queue, claim=claim, unkeyed=unkeyed, keyed=keyed)
    for (queue, claim), of_claim in moves.items():
        yield Call("requeue", queue=queue, claim=claim, moves=of_claim)


def _move(outcome: RetryLater | Release) -> dict[str, object]:
    delivery = outcome.delivery
    if isinstance(outcome, RetryLater):
        line, marks = "back", to_marks(delivery.attempt + 1, 0, redelivered=False)
    else:
        line, marks = "front", to_marks(delivery.attempt, delivery.crashes, redelivered=True)
    delay = milliseconds(outcome.delay)
    return {"id": delivery.receipt.id, "line": line, "marks": marks, "delay": delay}


def _bury(dead: Dead) -> Call:
    delivery, envelope = dead.delivery, dead.delivery.envelope
    failure = msgspec.json.encode(Failure(dead.error, dead.traceback, dead.attempts))
    fence = msgspec.structs.asdict(delivery.receipt) if delivery.receipt else {}
    return Call("bury", to_meta(envelope), envelope.body, failure, queue=delivery.queue, **fence)
