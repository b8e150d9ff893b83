"""The doctor compares snapshots of a deployment and reports what is wrong.

`evidence` adds what workers remember of earlier calls. The rules are in the `*_rules` modules, and
each backend checks its own settings.
"""

from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import get_args

from postroad.admin.doctor.deployment_rules import (
    check_broker,
    check_database_connections,
    check_names,
    check_store,
)
from postroad.admin.doctor.evidence import Fleet, QueueEvidence
from postroad.admin.doctor.queue_rules import check_queue
from postroad.admin.doctor.worker_rules import check_workers
from postroad.admin.doctor.workflow_rules import check_workflows
from postroad.admin.existing import require_existing_store
from postroad.admin.snapshots import Snapshot, compare
from postroad.client.connections import Connections
from postroad.client.registry import Registry
from postroad.core.errors import ConfigError, Unavailable
from postroad.core.specs import QueueSpec
from postroad.ports.broker import Finding, Severity


async def check_settings(connections: Connections) -> list[Finding]:
    """Run the health checks of the broker and of the store."""
    findings = await connections.connection.broker.inspector.check_health()
    if not connections.broker_is_store:
        with suppress(Unavailable, ConfigError):  # `check_store` reports these.
            await require_existing_store(connections)
            findings += await connections.store_connection.broker.inspector.check_health()
    return findings


def examine(
    connections: Connections,
    earlier: Snapshot,
    later: Snapshot,
    settings: Sequence[Finding],
    apps: Collection[Registry] = (),
    midway: Snapshot | None = None,
) -> list[Finding]:
    """Apply the rules that need no I/O, and return the findings with the most severe first.

    `settings` is the result of `check_settings`. `apps` are those whose code the caller has
    loaded. With any of those, this may block. A snapshot from `midway` between the other two tells
    a burst from a steady rise.
    """
    declared = [handler.spec for app in apps for handler in app.handlers.values()]
    fleet = Fleet.of(earlier, later)
    findings = [
        *settings,
        *check_broker(connections, later),
        *check_store(connections, earlier, later),
        *check_workers(earlier, fleet, later.store_time),
        *check_database_connections(later, apps),
    ]
    queues_by_app = _queues_by_app(later, declared)
    for activity in compare(earlier, later):
        queue = QueueEvidence(activity, fleet, later, midway)
        app_queues = queues_by_app.get(queue.name.partition(".")[0])
        findings += check_queue(queue, app_queues, connections.features.partitioned)
    findings += check_names(declared or later.catalog.queues.values())
    return _by_severity(findings)


async def add_workflow_findings(
    connections: Connections, now: Snapshot, findings: list[Finding]
) -> list[Finding]:
    """Complete the result of `examine` with the rules that read the records of workflows."""
    return _by_severity(findings + await check_workflows(connections, now, findings))


def _by_severity(findings: list[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda finding: get_args(Severity).index(finding.severity))


def _queues_by_app(now: Snapshot, declared: Collection[QueueSpec]) -> dict[str, set[str]]:
    """Return the queues that each app has handlers for, where a heartbeat or its code says."""
    by_app: dict[str, set[str]] = {}
    for heartbeat in now.heartbeats:
        by_app.setdefault(heartbeat.app, set()).update(heartbeat.queues, heartbeat.left_out)
    for queue in declared:
        by_app.setdefault(queue.name.partition(".")[0], set()).add(queue.name)
    return by_app
