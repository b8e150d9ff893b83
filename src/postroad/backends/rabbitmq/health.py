"""The health checks that `doctor` runs on RabbitMQ: alarms, policies and unrouted messages."""

import re

from postroad.backends.rabbitmq import layout
from postroad.backends.rabbitmq.management import API_VARIABLE, ManagementAPI, RabbitMQPolicy
from postroad.core.text import counted
from postroad.ports.broker import Finding

_HARMFUL_POLICY_KEYS = {
    "message-ttl": "dead-letters messages that wait too long",
    "expires": "deletes idle queues with their messages",
    "delivery-limit": "dead-letters the neighbours of a message that kills workers",
    "max-length": "refuses sends, and can stall every queue's delays",
    "max-length-bytes": "refuses sends, and can stall every queue's delays",
}


async def check_policies_and_alarms(management: ManagementAPI, queues: list[str]) -> list[Finding]:
    policies = await management.policies()
    if policies is None:
        return [
            Finding(
                "note",
                "unchecked-settings",
                "RabbitMQ's policies, alarms and unacked messages cannot be seen from here.",
                "AMQP does not tell them, and no management API answered.",
                f"Set {API_VARIABLE}, as in http://host:15672, for a user with the monitoring tag.",
            )
        ]
    findings = [finding for policy in policies for finding in _check_policy(policy, queues)]
    for node in await management.nodes() or ():
        if alarm := "memory" if node.mem_alarm else "disk" if node.disk_free_alarm else None:
            findings.append(
                Finding(
                    "problem",
                    "broker-full",
                    "RabbitMQ holds back every send and retry.",
                    f"{node.name} has a {alarm} alarm.",
                    f"Give it more {alarm}, or drain the deepest queues.",
                )
            )
    return findings


def unrouted_finding(count: int) -> Finding:
    return Finding(
        "warning",
        "unrouted-delays",
        f"{counted(count, 'delayed message')} found no queue.",
        f"The queue was gone when the delay ended, so {layout.UNROUTED} keeps what was due.",
        f"Once it is back, shovel {layout.UNROUTED} to the exchange {layout.DELAYS_END}, keeping"
        " the routing keys. If none is wanted, purge it.",
    )


def _check_policy(policy: RabbitMQPolicy, queues: list[str]) -> list[Finding]:
    try:
        matched = [queue for queue in queues if re.search(policy.pattern, queue)]
    # Erlang accepts some patterns that Python does not.
    except re.error:
        return []
    if not matched or policy.apply_to not in ("all", "queues", "quorum_queues"):
        return []
    return [
        Finding(
            "problem" if key == "expires" else "warning",
            "unsafe-setting",
            f"A policy {_HARMFUL_POLICY_KEYS[key]}.",
            f"The policy {policy.name!r} sets {key}, and matches {', '.join(matched[:5])}.",
            f"Take {key} out of it, or narrow its pattern.",
        )
        for key in policy.definition
        if key in _HARMFUL_POLICY_KEYS
    ]
