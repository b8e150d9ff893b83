"""The health check of RabbitMQ's policies: which of them can lose or hold up our messages.

Each queue is subject to one policy and one operator policy: the matching ones of highest priority.
If the policies or the queue's own arguments set the same limit, the lowest value applies.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from postroad.backends.rabbitmq import layout
from postroad.backends.rabbitmq.management import RabbitMQPolicy, RabbitMQQueue
from postroad.ports.broker import Finding, Severity

_LENGTH_LIMITS = ("max-length", "max-length-bytes")
_STREAM_LIMITS = ("max-age", "max-length-bytes")
_NOT_FOR_STREAMS = {
    *("expires", "message-ttl", "max-length", "overflow", "delivery-limit", "queue-mode"),
    *("dead-letter-exchange", "dead-letter-routing-key", "dead-letter-strategy"),
}
_NOT_FOR_QUORUM_QUEUES = {"max-age", "stream-max-segment-size-bytes", "max-priority", "queue-mode"}
_UNSUPPORTED_KEYS = {"stream": _NOT_FOR_STREAMS, "quorum": _NOT_FOR_QUORUM_QUEUES}
"""RabbitMQ skips a whole policy for a queue whose type does not support one of its keys."""
_MAX_NAMES = 5


class _Harm(NamedTuple):
    severity: Severity
    effect: str
    other_remedy: str = ""


def check_policies(
    policies: Collection[RabbitMQPolicy], queues: Iterable[RabbitMQQueue]
) -> list[Finding]:
    """One finding for each harm that a key of a policy does, with the queues that it affects."""
    affected: dict[tuple[str, str, _Harm], list[str]] = defaultdict(list)
    for queue in queues:
        applied = list(_applied_policies(policies, queue))
        # Unlike a limit, a policy's overflow setting replaces the queue's own.
        overflow = queue.arguments.get("x-overflow")
        for policy in applied:
            overflow = policy.definition.get("overflow", overflow)
        for policy in applied:
            title = f"{'operator policy' if policy.is_operator else 'policy'} {policy.name!r}"
            for key, value in policy.definition.items():
                if queue.type == "stream":
                    harm = _harm_to_stream(queue.name, key)
                else:
                    harm = _harm_to_queue(queue, key, value, overflow != "reject-publish")
                if harm is not None:
                    affected[title, key, harm].append(queue.name)
    return [
        Finding(
            harm.severity,
            "unsafe-setting",
            f"A policy {harm.effect}.",
            f"The {title} sets {key}, and applies to {_some_of(names)}.",
            f"Take {key} out of it, or narrow its pattern{harm.other_remedy}.",
        )
        for (title, key, harm), names in affected.items()
    ]


def _applied_policies(
    policies: Collection[RabbitMQPolicy], queue: RabbitMQQueue
) -> Iterator[RabbitMQPolicy]:
    """The queue's policy, and then its operator policy.

    We match the patterns ourselves. The API also names each queue's policies, but it lags a change
    by seconds, and it says nothing of a queue that does not exist yet.
    """
    for is_operator in (False, True):
        matching = [p for p in policies if p.is_operator == is_operator and _matches(p, queue)]
        if matching:
            yield max(matching, key=lambda policy: policy.priority)


def _matches(policy: RabbitMQPolicy, queue: RabbitMQQueue) -> bool:
    own_type = "streams" if queue.type == "stream" else f"{queue.type}_queues"
    if policy.apply_to not in ("all", "queues", own_type):
        return False
    if not policy.definition.keys().isdisjoint(_UNSUPPORTED_KEYS.get(queue.type, ())):
        return False
    try:
        return re.search(policy.pattern, queue.name) is not None
    # Erlang accepts some patterns that Python does not.
    except re.error:
        return policy.name == (queue.operator_policy if policy.is_operator else queue.policy)


def _harm_to_stream(name: str, key: str) -> _Harm | None:
    if name == layout.CATALOG and key in _STREAM_LIMITS:
        return _Harm("problem", "deletes the record of which queues exist")
    if name != layout.CATALOG and key == "max-length-bytes":
        return _Harm("warning", "deletes events from the log before their retention ends")
    return None


def _harm_to_queue(queue: RabbitMQQueue, key: str, value: object, drops: bool) -> _Harm | None:
    """What one key of a policy does to a queue. `drops` is whether it drops messages when full."""
    is_tier = queue.name in layout.ALL_TIERS
    dead_letters = is_tier or "x-dead-letter-exchange" in queue.arguments
    # A negative delivery limit means none.
    if key == "delivery-limit" and isinstance(value, int) and value < 0:
        return None
    match key:
        case "expires":
            return _Harm("problem", "deletes idle queues with their messages")
        case _ if key in _LENGTH_LIMITS and drops:
            remedy = ', or set its overflow to "reject-publish"'
            return _Harm("problem", "drops the oldest messages of a full queue", remedy)
        case _ if key in _LENGTH_LIMITS:
            return _Harm("warning", "refuses messages, and can stall every queue's delays")
        case "overflow" if is_tier and drops and value != "reject-publish":
            return _Harm("problem", "lets RabbitMQ lose delays and retries at a restart")
        case "message-ttl" if is_tier:
            return _Harm("warning", "ends delays early, so that workers must send them again")
        case "message-ttl" if dead_letters:
            return _Harm("warning", "dead-letters messages that wait too long")
        case "message-ttl":
            return _Harm("problem", "deletes messages that wait too long")
        case "delivery-limit" if not dead_letters:
            return _Harm("problem", "deletes messages that are listed or redelivered too often")
        case "delivery-limit" if not is_tier:
            return _Harm("warning", "dead-letters the neighbours of a message that kills workers")
        case "consumer-timeout" if not is_tier:
            return _Harm("warning", "interrupts and repeats long calls")
    return None


def _some_of(names: list[str]) -> str:
    more = len(names) - _MAX_NAMES
    return ", ".join(names[:_MAX_NAMES]) + (f" and {more} more" if more > 0 else "")
