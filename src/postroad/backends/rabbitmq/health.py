"""The health checks that `doctor` runs on RabbitMQ: its version, alarms, policies and delays."""

import re

from postroad.backends.rabbitmq import layout
from postroad.backends.rabbitmq.catalog import CatalogContents
from postroad.backends.rabbitmq.connection import AMQPConnector
from postroad.backends.rabbitmq.declarer import QUORUM
from postroad.backends.rabbitmq.management import (
    API_VARIABLE,
    ManagementAPI,
    RabbitMQNode,
    RabbitMQQueue,
)
from postroad.backends.rabbitmq.policies import check_policies
from postroad.core.text import counted
from postroad.ports.broker import Finding

_OLDEST_MAJOR_VERSION = 4
_TIER_WINDOW = 32
"""A delay tier stalls once this many of its messages wait to be passed on."""
_RESTART_TIME = 360_000
"""For this many milliseconds, a node counts as just restarted. By default, RabbitMQ tries twice in
that time to pass on a stuck message."""


async def check_server_version(connector: AMQPConnector) -> list[Finding]:
    version = (await connector.connect()).server_version
    major = re.match(r"[0-9]+", version)
    if major is None or int(major[0]) >= _OLDEST_MAJOR_VERSION:
        return []
    return [
        Finding(
            "warning",
            "old-server",
            "One worker gets all the messages of an ordered queue, however many there are.",
            f"RabbitMQ {version} ignores the priorities that spread partitions over workers.",
            f"Upgrade to RabbitMQ {_OLDEST_MAJOR_VERSION}.0 or later.",
        )
    ]


async def check_through_api(management: ManagementAPI, catalog: CatalogContents) -> list[Finding]:
    """The checks that need the management API."""
    if (
        (policies := await management.policies()) is None
        or (operator_policies := await management.operator_policies()) is None
        or (queues := await management.queues()) is None
    ):
        return [
            Finding(
                "note",
                "unchecked-settings",
                "RabbitMQ's policies, alarms and unacked messages cannot be seen from here.",
                "AMQP does not tell them, and no management API answered. A policy with a TTL or a"
                " length limit can delete messages.",
                f"Set {API_VARIABLE}, as in http://host:15672, for a user with the monitoring tag.",
            )
        ]
    findings = check_policies(policies + operator_policies, _our_queues(queues, catalog))
    nodes = await management.nodes() or []
    findings += _check_delay_tiers(queues, nodes)
    for node in nodes:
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


def _check_delay_tiers(queues: list[RabbitMQQueue], nodes: list[RabbitMQNode]) -> list[Finding]:
    # A busy tier always has a few messages in transit. So unless a node has just restarted, report
    # only a tier that has enough of them to stall.
    threshold = 1 if any(node.uptime < _RESTART_TIME for node in nodes) else _TIER_WINDOW
    tiers = [q for q in queues if q.name in layout.ALL_TIERS and q.messages_dlx >= threshold]
    if not tiers:
        return []
    return [
        Finding(
            "warning",
            "late-delays",
            "Delays and retries are late.",
            f"RabbitMQ has yet to pass on {counted(sum(q.messages_dlx for q in tiers), 'message')}"
            f" from {', '.join(q.name for q in tiers)}. If the next queue was full, or was not up"
            " yet after a restart, it tries again only every 3 minutes.",
            "Make room in any full queue. To have RabbitMQ try every second, set"
            " dead_letter_worker_publisher_confirm_timeout to 1000 in advanced.config.",
        )
    ]


def _our_queues(queues: list[RabbitMQQueue], catalog: CatalogContents) -> list[RabbitMQQueue]:
    """Postroad's queues among these, and the delay tiers that a longer delay would create."""
    names = [name for queue in catalog.queues.values() for name in layout.parts(queue)]
    names += map(layout.dead, catalog.queues)
    names += {layout.log(event.topic) for event in catalog.events.values()}
    found = {name: RabbitMQQueue(name, arguments=QUORUM) for name in layout.ALL_TIERS}
    found |= {queue.name: queue for queue in queues}
    ours = [*sorted(names), layout.CATALOG, layout.UNROUTED, *layout.ALL_TIERS]
    return [found[name] for name in ours if name in found]
