"""The doctor's rules about worker processes that do not consume, or that die."""

from collections.abc import Iterator

from postroad.admin.doctor.evidence import Fleet, QueueEvidence, age_of, held_by
from postroad.admin.snapshots import Snapshot
from postroad.core.text import counted, span
from postroad.ports.broker import Finding
from postroad.telemetry.heartbeats import STARTING, STOPPING, Heartbeat

_MAX_START_SECONDS = 60.0
_CRASH_LOOP_DEATHS = 3
_CRASH_LOOP_HORIZON, _CRASH_LOOP_OVER_AFTER = 900.0, 300.0
_REPORT_LAG = 10.0
"""A process may have lived for this long after its last report."""

_WHY_WORKERS_DIE = "Look in its log and the system's for why, such as a lack of memory."


def check_workers(earlier: Snapshot, fleet: Fleet, now: float) -> Iterator[Finding]:
    """Report each worker that was not consuming in both snapshots, and apps that keep crashing."""
    troubled = {heartbeat.identity for heartbeat in earlier.heartbeats if heartbeat.trouble}
    for heartbeat in fleet.live:
        is_young = heartbeat.at - heartbeat.started_at < _MAX_START_SECONDS
        is_deploy = heartbeat.trouble == STOPPING or (heartbeat.trouble == STARTING and is_young)
        if heartbeat.trouble and heartbeat.identity in troubled and not is_deploy:
            yield Finding(
                "problem",
                "worker-in-trouble",
                f"A worker of {heartbeat.app} is not consuming.",
                f"{heartbeat.process}: {heartbeat.trouble}",
                "Read that worker's log.",
            )
    for app in sorted({each.app for each in fleet.lost}):
        yield from _crash_loop(app, fleet, now)


def _crash_loop(app: str, fleet: Fleet, now: float) -> Iterator[Finding]:
    """Processes that died together, as with their machine, count as one death."""
    lost = [e for e in fleet.lost if e.app == app and age_of(e, now) < _CRASH_LOOP_HORIZON]
    deaths: list[Heartbeat] = []
    for each in sorted(lost, key=lambda heartbeat: heartbeat.at):
        if not deaths or each.started_at > deaths[-1].at + 1:
            deaths.append(each)
    if len(deaths) >= _CRASH_LOOP_DEATHS and age_of(deaths[-1], now) < _CRASH_LOOP_OVER_AFTER:
        yield Finding(
            "problem",
            "worker-in-trouble",
            f"Workers of {app} keep dying.",
            f"{len(deaths)} died one after another in the last {span(age_of(deaths[0], now))}. The"
            f" latest was {deaths[-1].process}.",
            f"{_WHY_WORKERS_DIE} If you restart them with SIGKILL, use SIGTERM.",
        )


def check_stranded(queue: QueueEvidence) -> Iterator[Finding]:
    """Report messages that a dead worker still holds, in a queue that has live workers too."""
    activity = queue.activity
    unacked = min(activity.status.unacked or 0, activity.earlier.unacked or 0)
    stranded = unacked - held_by(queue.workers)
    if stranded <= 0 or not queue.lost:
        return
    last = min(queue.lost, key=lambda heartbeat: age_of(heartbeat, queue.now))
    held = last.queues[queue.name]
    # On a busy queue, the live workers' counts are out of date, and differ from the broker's.
    is_quiet = not any(activity.recent.outcomes.values())
    is_leased = age_of(last, queue.now) < held.lease + _REPORT_LAG
    if (is_leased and held.held) or (is_quiet and (is_leased or held.held)):
        yield Finding(
            "warning",
            "worker-in-trouble",
            "A worker died or froze, and its messages come back only when their lease ends.",
            f"{counted(stranded, 'unacked message')} in no live worker.{describe_lost(queue)}"
            + (f" The lease is {span(held.lease)}." if held.lease else ""),
            f"The messages need no action. {_WHY_WORKERS_DIE}",
            queue.name,
        )


def describe_lost(queue: QueueEvidence) -> str:
    if not queue.lost:
        return ""
    last = min(queue.lost, key=lambda heartbeat: age_of(heartbeat, queue.now))
    ago = span(age_of(last, queue.now))
    return f" {last.process} fell silent about {ago} ago, without having stopped."
