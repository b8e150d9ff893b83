"""One run of the doctor, as `postroad doctor` and `Admin.doctor` make it."""

import time
from collections.abc import Collection
from typing import NamedTuple

from postroad.admin.doctor import add_workflow_findings, check_settings, examine
from postroad.admin.queues import Progress, no_progress
from postroad.admin.snapshots import Snapshot, take_snapshot
from postroad.client.connections import Connections
from postroad.client.registry import Registry
from postroad.ports.broker import Finding
from postroad.runtime import io_thread

WINDOW = 5.0
"""How many seconds the doctor watches."""


class Checkup(NamedTuple):
    """What the doctor has found, and the last snapshot that it took."""

    findings: list[Finding]
    snapshot: Snapshot


def run_checkup(
    connections: Connections,
    registries: Collection[Registry],
    seconds: float | None = None,
    progress: Progress = no_progress,
) -> Checkup:
    """Watch for `seconds`, and apply the rules. This blocks, and `progress` counts to 100."""
    declared = [handler.spec for each in registries for handler in each.handlers.values()]
    io_thread.run(connections.connection.broker.inspector.require_existing())
    earlier = io_thread.run(take_snapshot(connections, declared))
    settings = io_thread.run(check_settings(connections))

    def watch_for_half() -> Snapshot:
        for _ in range(50):
            time.sleep((WINDOW if seconds is None else seconds) / 100)
            progress(1)
        return io_thread.run(take_snapshot(connections, declared))

    midway, later = watch_for_half(), watch_for_half()
    findings = examine(connections, earlier, later, settings, registries, midway)
    return Checkup(io_thread.run(add_workflow_findings(connections, later, findings)), later)
