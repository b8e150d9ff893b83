"""One worker process, from its `Launch` to its exit code.

Async handlers own the main thread and may block it, so the I/O thread conducts the stop.
"""

import asyncio
import faulthandler
import gc
import logging
import os
import signal
import sys
import threading
import traceback
from concurrent.futures import Future
from contextlib import suppress
from importlib import import_module
from typing import IO, NoReturn

import msgspec
from msgspec.structs import replace

from postroad.client.registry import Registry
from postroad.core.errors import PostroadError
from postroad.core.log import log
from postroad.core.text import printable
from postroad.runtime import io_thread
from postroad.telemetry.logs import log_to_stderr
from postroad.worker.group import WorkerGroup
from postroad.worker.loading import load_registry, select_handlers
from postroad.worker.maintenance.heartbeat import Uplink
from postroad.worker.process.launch import Exit, Launch, read_frame, take_over
from postroad.worker.process.parent import Parent

_ORPHAN_GRACE = 1.0
_TEARDOWN_PATIENCE = 2.0
"""How long lifespans get to end while a handler is stuck, perhaps on their very loop."""
_ORPHAN_LIFETIME = 10.0


class Process:
    def __init__(self, launch: Launch, parent: Parent | None) -> None:
        self._launch = launch
        self._parent = parent
        self._io = io_thread.loop()
        self._stopping = asyncio.Event()
        self._may_tear_down: Future[None] = Future()
        self._torn_down = threading.Event()
        self._crew: WorkerGroup | None = None
        self._exit_code = 0

    def load(self) -> None:
        launch = self._launch
        sys.path[:] = launch.import_path
        # Also for apps that only send, and for handlers' own children.
        for place, url in vars(launch.addresses).items():
            if url:
                os.environ[f"POSTROAD_{place.upper()}"] = url
        registries = list(dict.fromkeys(map(load_registry, launch.targets)))
        for module in launch.modules:
            import_module(module)
        for registry in registries:
            registry.override(launch.addresses)
        self._handlers = select_handlers(registries, launch.only)
        self._crew = WorkerGroup(self._handlers, launch.grace)

    def listen(self, commands: IO[bytes]) -> None:
        while (frame := read_frame(commands)) is not None:
            if frame and self._parent:
                self._io.call_soon_threadsafe(self._parent.receive, frame)
            else:
                self.stop()
        self._io.call_soon_threadsafe(self._hurry)
        # No one is left to kill us if an import, a lifespan or a user's thread will not end.
        threading.Event().wait(_ORPHAN_LIFETIME)
        _exit_now(1)

    def stop(self) -> None:
        self._io.call_soon_threadsafe(self._stopping.set)

    def _hurry(self) -> None:
        if self._crew is not None:
            # A suspect's lease died with the parent, so it must not run on.
            self._crew.limit_grace(0 if self._parent else _ORPHAN_GRACE)
        self._stopping.set()

    async def serve(self) -> int:
        assert self._crew is not None
        async with self._crew.lifespans():
            conducting = io_thread.submit(self._conduct(self._crew))
            await asyncio.wrap_future(self._may_tear_down)
        self._torn_down.set()
        await asyncio.wrap_future(conducting)
        return self._exit_code

    async def _conduct(self, crew: WorkerGroup) -> None:
        uplink = self._uplink(crew)
        pulsing = uplink and asyncio.create_task(uplink.run())
        working = asyncio.create_task(self._work(crew))
        working.add_done_callback(lambda _: self._stopping.set())
        await self._stopping.wait()
        working.cancel()
        if await crew.drain():
            await crew.close()
            await crew.sign_off()
            self._may_tear_down.set_result(None)
        else:
            self._may_tear_down.set_result(None)
            await asyncio.to_thread(self._torn_down.wait, _TEARDOWN_PATIENCE)
            await crew.sign_off()  # Now, since nothing may delay the exit once it has settled.
            crew.abandon()
            await crew.close()
            _exit_now(0)
        if uplink and pulsing:
            pulsing.cancel()
            await uplink.tell()
        faulthandler.cancel_dump_traceback_later()
        with suppress(asyncio.CancelledError):
            await working

    async def _work(self, crew: WorkerGroup) -> None:
        await crew.start(isolation=self._isolation, on_stuck=self._replace, supplier=self._parent)
        self._guard_against_freezing()
        if self._launch.burst:
            await crew.until_drained()
            self._exit_code = Exit.DRAINED
        else:
            await self._stopping.wait()

    def _uplink(self, crew: WorkerGroup) -> Uplink | None:
        if self._launch.pulse_pipe is None:
            return None
        queues = [
            (registry.connections(), [handler.spec for handler in handlers])
            for registry, handlers in self._handlers.items()
            if self._launch.measures
        ]
        os.set_inheritable(self._launch.pulse_pipe, False)
        return Uplink(os.fdopen(self._launch.pulse_pipe, "wb"), crew.reports, queues)

    def _isolation(self, registry: Registry) -> Launch:
        only = [handler.spec.name for handler in self._handlers[registry]]
        return replace(self._launch, only=only, burst=False, isolated=True, pulse_pipe=None)

    def _replace(self) -> None:
        log.error("This process drains and is replaced, since a thread cannot be killed")
        self._stopping.set()

    def _guard_against_freezing(self) -> None:
        """Exit if a call holds the GIL past every timeout. Only C code can notice that."""
        timeouts = [h.options.timeout for each in self._handlers.values() for h in each]
        if None not in timeouts and not self._stopping.is_set():
            limit = max([60, *filter(None, timeouts)]) + self._launch.grace
            faulthandler.dump_traceback_later(limit, exit=True, file=2)
            self._io.call_later(10, self._guard_against_freezing)


def main() -> int:
    commands = take_over(0, "rb", replacement=os.open(os.devnull, os.O_RDONLY))
    launch = msgspec.msgpack.decode(read_frame(commands) or sys.exit(), type=Launch)
    parent = Parent(take_over(1, "wb", replacement=2)) if launch.isolated else None
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    process = Process(launch, parent)
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        # A signal to the whole group is for the parent, which holds the suspect's lease.
        signal.signal(signal_number, lambda *_: None if parent else process.stop())
    threading.Thread(target=process.listen, args=[commands], daemon=True).start()
    try:
        process.load()
        gc.freeze()  # Or each full collection would walk all that was imported.
        log_to_stderr(as_json=launch.json_logs)
        with asyncio.Runner(loop_factory=io_thread.new_event_loop) as runner:
            return runner.run(process.serve())
    except PostroadError as error:
        print(f"Error: {printable(str(error))}", file=sys.stderr)
    except Exception:
        print(printable(traceback.format_exc()), file=sys.stderr)
    return Exit.CANNOT_START


def _exit_now(code: int) -> NoReturn:
    with suppress(Exception):
        logging.shutdown()
    os._exit(code)


if __name__ == "__main__":
    sys.exit(main())
