"""One worker's gate and finalizer for results, and the follow-ups that their changes require."""

from collections.abc import Callable, Sequence
from typing import Any

from postroad.client.registry import Registry
from postroad.client.results.store import Updated
from postroad.core.envelope import Delivery
from postroad.core.log import log
from postroad.core.results.record import Result
from postroad.runtime.batcher import Batcher
from postroad.runtime.loops import SupervisedLoop
from postroad.worker.local_queue import LocalQueue
from postroad.worker.results.finalizer import ResultFinalizer
from postroad.worker.results.gate import ResultGate


class WorkerResults:
    """Builds the gate and the finalizer, and does their follow-ups in the background.

    No job waits for a follow-up. If one is lost, its record becomes due and a worker repeats it.
    """

    def __init__(
        self,
        registry: Registry,
        queues: dict[str, LocalQueue],
        on_lost: Callable[[Sequence[Delivery]], None],
    ) -> None:
        producer = registry.producer()
        self._tracker = producer.results
        self._follow_ups = Batcher("Following up results", self._follow_up, _log_failure)
        self.gate = ResultGate(self._tracker.store, self._add_follow_ups, on_lost)
        self.finalizer = ResultFinalizer(
            producer, queues, self._add_follow_ups, self.gate.on_call_ended
        )
        self.loops: list[SupervisedLoop | Batcher[Any]] = [
            *self.gate.loops,
            self.finalizer.loop,
            self._follow_ups,
        ]

    @property
    def is_following_up(self) -> bool:
        return not self._follow_ups.is_idle

    def _add_follow_ups(self, updated: Updated) -> None:
        if updated.to_follow_up:
            self._follow_ups.add(updated.to_follow_up)

    async def _follow_up(self, batches: list[dict[str, Result]]) -> None:
        records = {name: record for batch in batches for name, record in batch.items()}
        await self._tracker.follow_up(records)


def _log_failure(_: object, error: BaseException) -> None:
    log.error("Following up results failed, and will be tried again", exc_info=error)
