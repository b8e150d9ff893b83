"""What `task.schedule(...)` returns."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, ParamSpec

from postroad.client import schedules
from postroad.client.blobs import OFFLOAD_OVER
from postroad.client.registry import Registry
from postroad.client.schedules import SavedSchedule, Timing
from postroad.core.errors import InvalidPayload
from postroad.core.handler import TaskHandler
from postroad.core.message import refuse_in_workflow
from postroad.runtime.callers import ASYNC, BLOCKING, Caller, run_sync

P = ParamSpec("P")


class StoredSchedule(Generic[P]):
    """One named schedule of a task. Saving and deleting it join `app.transaction`."""

    def __init__(
        self,
        registry: Registry,
        handler: TaskHandler,
        name: str,
        timing: Callable[[], Timing],
        expires: float | None,
        headers: dict[str, str],
    ) -> None:
        """Only `save` calls `timing`, so a schedule can be deleted without giving its times."""
        self._registry = registry
        self._handler = handler
        self._name = name
        self._timing = timing
        self._expires = expires
        self._headers = headers

    def save(self, /, *args: P.args, **kwargs: P.kwargs) -> None:
        """Create or replace the schedule. Each tick enqueues the task with these arguments.

        Args:
            *args: The function's own arguments, by position.
            **kwargs: The function's own arguments, by name.
        """
        run_sync(self._change(BLOCKING, partial(schedules.save, self._describe(args, kwargs))))

    async def asave(self, /, *args: P.args, **kwargs: P.kwargs) -> None:
        """Like `save`, with the same arguments, but does not block the event loop."""
        await self._change(ASYNC, partial(schedules.save, self._describe(args, kwargs)))

    def delete(self) -> None:
        """Remove the schedule, if it exists. Ticks that were sent already still run."""
        run_sync(self._change(BLOCKING, schedules.delete))

    async def adelete(self) -> None:
        """Like `delete`, but does not block the event loop."""
        await self._change(ASYNC, schedules.delete)

    def __repr__(self) -> str:
        return f"<Schedule {self._name!r} of {self._handler.spec.name}>"

    if not TYPE_CHECKING:  # A type checker that saw this would accept any attribute.

        def __getattr__(self, name):
            remedy = (
                "Store it with .save(...), and each tick enqueues the task. To run the task once,"
                " later, use task.using(delay=...).enqueue(...)."
            )
            raise AttributeError(f"A schedule has no attribute {name!r}. {remedy}", name="")

    def _describe(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> SavedSchedule:
        handler, timing = self._handler, self._timing()
        arguments = handler.codec.bind(args, kwargs)
        headers = dict(self._headers)
        body = handler.codec.encode(arguments, headers=headers)
        limit = min(OFFLOAD_OVER, self._registry.connections().features.max_body_bytes)
        if len(body) > limit:
            raise InvalidPayload(
                f"The arguments of the schedule {self._name!r} are {len(body):,} bytes, over the"
                f" limit of {limit:,}. Store the data yourself, and give its address."
            )
        headers |= self._registry.headers()
        return SavedSchedule(
            name=self._name,
            timing=timing,
            queue=handler.spec,
            task=handler.name,
            key=handler.key_of(arguments),
            body=body.decode(),
            headers=headers | handler.tenant_header(arguments) or None,
            expires=self._expires,
        )

    async def _change(
        self,
        caller: Caller,
        transition: Callable[[SavedSchedule | None, float], SavedSchedule | None],
    ) -> None:
        refuse_in_workflow("Saving or deleting a schedule")
        queue = self._handler.spec.name
        name = schedules.record_name(queue, self._name)
        await self._registry.producer().change_schedule(caller, queue, (name, transition))
