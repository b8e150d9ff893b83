"""Acting on records that are due: timers, lost messages, and unfinished follow-ups."""

from postroad.client.records import PAGE
from postroad.client.results.tracker import ResultTracker
from postroad.core.results import upkeep
from postroad.worker.maintenance.task import MIN_INTERVAL, MaintenanceTask, time_to_next_poll

_POLL_INTERVAL = 0.5


class DueResults(MaintenanceTask):
    """Polls the store for an app's due records, and acts on them.

    Every worker of the app does this. If several find the same record, only one changes it.
    """

    def __init__(
        self,
        app: str,
        tracker: ResultTracker,
        burst_horizon: float,
    ) -> None:
        super().__init__("Checking the store for workflows that are due")
        self._app = app
        self._tracker = tracker
        self._burst_horizon = burst_horizon

    async def step(self) -> float:
        store = self._tracker.store
        due = await store.records.due(self._app, PAGE)
        if due.names:
            updated = await store.update((name, upkeep.fall_due) for name in due.names)
            await self._tracker.follow_up(updated.to_follow_up)
            return MIN_INTERVAL
        return time_to_next_poll(due, _POLL_INTERVAL)

    async def is_done(self) -> bool:
        due = await self._tracker.store.records.due(self._app, 1)
        return not due.names and (
            due.next_at is None or due.next_at > due.now + self._burst_horizon
        )
