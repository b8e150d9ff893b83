"""One worker process, from its launch to its exit code.

Async handlers own the main thread and may block it, so the I/O thread manages the stop.
"""

import asyncio
import faulthandler
import sys
import threading
from concurrent.futures import Future
from contextlib import suppress

from postroad.core.log import log
from postroad.runtime import io_thread
from postroad.runtime.loops import SupervisedLoop
from postroad.runtime.threads import run_blocking
from postroad.telemetry import sentry
from postroad.worker.group import WorkerGroup
from postroad.worker.process import programs, startup
from postroad.worker.process.child_pool import ChildPool
from postroad.worker.process.launch import ExitCode, Launch, Notice, ParentCommand, Pipe
from postroad.worker.process.limits import SUCCESSOR_WAIT, ProcessLimits
from postroad.worker.process.status import StatusReporter

_ORPHAN_GRACE = 1.0
"""How long running calls get to finish once the supervisor has gone."""
_ORPHAN_LIFETIME = 10.0
"""How long after the supervisor has gone this process exits, whatever still runs."""
_TEARDOWN_TIMEOUT = 2.0
"""How long lifespans get to end while a handler is stuck, since it may be blocking their loop."""


class WorkerProcess:
    """Runs a `WorkerGroup`, and follows the supervisor's commands."""

    def __init__(self, launch: Launch, replies: Pipe | None) -> None:
        self._launch = launch
        self._status = replies and StatusReporter(replies)
        self._io = io_thread.loop()
        self._group: WorkerGroup | None = None
        self._stopping = asyncio.Event()
        self._grace: float | None = None
        self._needs_successor = False
        self._may_tear_down: Future[None] = Future()
        self._torn_down = threading.Event()
        self._guard = SupervisedLoop("Guarding against a freeze", self._guard_against_freezing)
        self._exit_code = 0

    def run(self, loop: asyncio.AbstractEventLoop) -> int:
        launch = self._launch
        self._handlers = startup.load_handlers(launch)
        has_limits = launch.max_messages or launch.max_memory
        self._group = group = WorkerGroup(
            self._handlers,
            launch.grace,
            children=ChildPool(launch, self._handlers),
            limits=self._limits() if has_limits else None,
            max_threads=launch.threads,
            on_stuck=lambda: self._ask_for_successor("a thread cannot be killed"),
        )
        serving = loop.create_task(self._serve(group))
        startup.run_loop_until(loop, serving)
        serving.result()
        return self._exit_code

    def listen(self, commands: Pipe) -> None:
        while (command := commands.receive()) is not None:
            self.stop(self._launch.grace if command is ParentCommand.STOP else None)
        self.stop(_ORPHAN_GRACE)
        # The supervisor has gone. Nobody is left to kill us if an import or a thread never ends.
        threading.Event().wait(_ORPHAN_LIFETIME)
        programs.exit_with_own(1, None)

    def stop(self, grace: float | None) -> None:
        """Stop from any thread. With a grace of None, running calls take as long as they need."""

        def begin() -> None:
            if grace is not None:
                self._grace = grace if self._grace is None else min(grace, self._grace)
                if self._group is not None:
                    self._group.limit_grace(grace)
            self._stopping.set()

        self._io.call_soon_threadsafe(begin)

    async def _serve(self, group: WorkerGroup) -> None:
        """On the main thread: keep the lifespans open until `_manage` lets them end."""
        async with group.lifespans():
            managing = io_thread.submit(self._manage(group))
            await startup.despite_cancellation(self._may_tear_down)
        self._torn_down.set()
        await startup.despite_cancellation(managing)

    async def _manage(self, group: WorkerGroup) -> None:
        """On the I/O thread: start the workers, wait for a reason to stop, and stop them."""
        working = asyncio.create_task(self._work(group))
        working.add_done_callback(lambda _: self._stopping.set())
        try:
            await self._stopping.wait()
            if working.done():  # The burst is over, or an app could not start.
                group.limit_grace(self._launch.grace)
            if self._grace is not None:  # The stop may have come before the group existed.
                group.limit_grace(self._grace)
            working.cancel()
            if not await group.drain():
                await self._abandon_and_exit(group)
            await group.close()
            await group.sign_off()
        finally:
            if not self._may_tear_down.done():
                self._may_tear_down.set_result(None)
        if self._status:
            await self._status.close()
        self._guard.cancel()
        faulthandler.cancel_dump_traceback_later()
        with suppress(asyncio.CancelledError):
            await working

    async def _work(self, group: WorkerGroup) -> None:
        if self._status and self._launch.reports_metrics:
            measured = self._handlers if self._launch.measures_queues else {}
            self._status.report_metrics(group.heartbeats, measured)
        await group.start()
        self._guard.wake()
        if self._status:
            self._status.notify(Notice.READY)
        if self._launch.burst:
            await group.until_drained()
            self._exit_code = ExitCode.DRAINED
        else:
            await self._stopping.wait()

    async def _abandon_and_exit(self, group: WorkerGroup) -> None:
        """Exit although calls are still running, since their threads cannot be killed."""
        self._may_tear_down.set_result(None)
        await run_blocking(self._torn_down.wait, _TEARDOWN_TIMEOUT)
        # These come first, because nothing may delay the exit later.
        await group.sign_off()
        await run_blocking(sentry.flush)
        started_at = min((job.started_at for job in group.unfinished_jobs()), default=None)
        group.abandon()
        try:
            programs.suspend_own(started_at)
            await group.close()
        finally:
            programs.exit_with_own(0, started_at)

    def _limits(self) -> ProcessLimits:
        def on_reached(reason: str) -> None:
            self._io.call_soon_threadsafe(self._ask_for_successor, reason)
            if self._group is not None:
                self._io.call_soon_threadsafe(self._group.fetch_in, SUCCESSOR_WAIT)

        return ProcessLimits(self._launch.max_messages, self._launch.max_memory, on_reached)

    def _ask_for_successor(self, reason: str) -> None:
        if not self._needs_successor and not self._stopping.is_set():
            self._needs_successor = True
            log.info("This process is being replaced, since %s", reason)
            if self._status:
                self._status.notify(Notice.NEEDS_SUCCESSOR)
            else:  # The supervisor cannot hear us, so it starts the successor when we have exited.
                self._stopping.set()

    async def _guard_against_freezing(self) -> float | None:
        """Have the process exit if a call holds the GIL past every timeout.

        No Python code can run then, so this keeps resetting faulthandler's timer, which runs in C.
        """
        timeouts = [h.options.timeout for each in self._handlers.values() for h in each]
        if None in timeouts:
            return None
        limit = max([60, *filter(None, timeouts)]) + self._launch.grace
        faulthandler.dump_traceback_later(limit, exit=True, file=2)
        return 10


def main() -> int:
    launch, commands, replies = startup.connect_to_parent()
    process = WorkerProcess(launch, replies)
    startup.on_stop_signals(lambda: process.stop(launch.grace))
    threading.Thread(target=process.listen, args=[commands], daemon=True).start()
    return startup.run_main(process.run)


if __name__ == "__main__":
    sys.exit(main())
