"""Telling the store which events a subscription skips, so that a replay can say so."""

from collections.abc import Sequence

import msgspec

from postroad.core.handler import Handler
from postroad.ports.store import SKIP_RULES, Store
from postroad.worker.maintenance.task import MaintenanceTask


class SkipRulesWriter(MaintenanceTask):
    """Writes each subscription's mark once, when the worker starts."""

    def __init__(self, store: Store, subscriptions: Sequence[Handler]) -> None:
        super().__init__("Reporting the subscriptions' options to the store")
        self._store = store
        self._subscriptions = subscriptions

    async def step(self) -> None:
        marks = (await self._store.marks(SKIP_RULES)).values
        for handler in self._subscriptions:
            rules = handler.skip_rules()
            value = msgspec.json.encode(rules).decode() if rules else None
            if marks.get(handler.spec.name) != value:
                await self._store.mark(SKIP_RULES, handler.spec.name, value)

    async def is_done(self) -> bool:
        return True
