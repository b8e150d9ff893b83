"""What worker processes and child processes both do as they start and end."""

import asyncio
import gc
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from importlib import import_module
from typing import Any

from postroad.client.registry import Registry
from postroad.core.errors import PostroadError
from postroad.core.handler import Handler
from postroad.core.text import printable
from postroad.runtime import io_thread
from postroad.runtime.native import refuse_gevent
from postroad.telemetry.logs import log_to_stderr
from postroad.worker.loading import load_registry, select_handlers
from postroad.worker.process import programs
from postroad.worker.process.launch import ExitCode, Launch, Pipe

_STOP_SIGNALS = signal.SIGINT, signal.SIGTERM


def connect_to_parent() -> tuple[Launch, Pipe, Pipe | None]:
    """The launch, the pipe for commands, and the pipe for replies."""
    commands = Pipe(_take_over(0, replacement=os.open(os.devnull, os.O_RDONLY)), "rb")
    launch: Launch = commands.receive() or sys.exit()
    descriptor = launch.reply_descriptor
    if descriptor == 1:
        descriptor = _take_over(1, replacement=2)
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    return launch, commands, None if descriptor is None else Pipe(descriptor, "wb")


def _take_over(descriptor: int, replacement: int) -> int:
    """Keep a standard stream for ourselves, where handlers and their programs cannot touch it."""
    private = os.dup(descriptor)
    os.dup2(replacement, descriptor)
    return private


def on_stop_signals(action: Callable[[], None]) -> None:
    """Handle SIGINT and SIGTERM in this process, but not in the forks that handlers make.

    `multiprocessing` ends its forks with SIGTERM, and would wait for ever if they ignored it.
    """
    forking = threading.local()

    def handle(*_: object) -> None:
        programs.note_stop_signal()
        action()

    def block() -> None:
        # A signal that reached the fork before it had reset its handlers would be lost.
        forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)

    def unblock() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, forking.mask)

    def reset_in_fork() -> None:
        signal.set_wakeup_fd(-1)
        defaults: tuple[Any, Any] = signal.default_int_handler, signal.SIG_DFL
        for number, default in zip(_STOP_SIGNALS, defaults, strict=True):
            if signal.getsignal(number) is handle:
                signal.signal(number, default)
        unblock()

    for number in _STOP_SIGNALS:
        signal.signal(number, handle)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=block, after_in_parent=unblock, after_in_child=reset_in_fork)


def load_handlers(launch: Launch) -> dict[Registry, list[Handler]]:
    """Import the user's apps, and set up logging unless they have."""
    sys.path[:] = launch.import_path
    # The environment also reaches apps that only send, and the programs that handlers start.
    for role, url in vars(launch.urls).items():
        if url:
            os.environ[f"POSTROAD_{role.upper()}"] = url
    try:
        registries = list(dict.fromkeys(map(load_registry, launch.targets)))
        for module in launch.modules:
            import_module(module)
    finally:
        refuse_gevent()  # Patching can break the import too, with an error that explains nothing.
    for registry in registries:
        registry.override(launch.urls)
    handlers = select_handlers(registries, launch.only, launch.excluded)
    gc.freeze()  # Otherwise each full collection would walk all that was imported.
    log_to_stderr(as_json=launch.json_logs)
    return handlers


def _give_threads_event_loops() -> None:
    """Let `asyncio.get_event_loop()` make a loop on a handler's thread, as it does in a script."""
    if sys.version_info < (3, 14):

        class AnyThreadPolicy(asyncio.DefaultEventLoopPolicy):
            def get_event_loop(self) -> asyncio.AbstractEventLoop:
                with suppress(RuntimeError):
                    # An earlier call on this thread may have closed the loop.
                    if not (loop := super().get_event_loop()).is_closed():
                        return loop
                self.set_event_loop(loop := self.new_event_loop())
                return loop

        asyncio.set_event_loop_policy(AnyThreadPolicy())


def run_loop_until(loop: asyncio.AbstractEventLoop, future: asyncio.Future[Any]) -> None:
    """Run the handlers' loop, even if a task that some handler started calls `sys.exit`.

    asyncio lets that exception out of the loop, but also passes it to whoever awaits the task.
    """
    if not future.done():  # Otherwise the callback would stop the loop's next run.
        future.add_done_callback(lambda _: loop.stop())
    while not future.done():
        with suppress(SystemExit, KeyboardInterrupt):
            loop.run_forever()


async def despite_cancellation(future: Future[None]) -> None:
    """Await a future, ignoring cancellation, since a handler may cancel every task of its loop."""
    waiting = asyncio.wrap_future(future)
    while not waiting.done():
        with suppress(asyncio.CancelledError):
            await asyncio.shield(waiting)
    waiting.result()


def run_main(main: Callable[[asyncio.AbstractEventLoop], int]) -> int:
    """Call `main` with the handlers' event loop, and report why it could not start."""
    _give_threads_event_loops()
    try:
        with asyncio.Runner(loop_factory=io_thread.new_event_loop) as runner:
            asyncio.set_event_loop(runner.get_loop())
            return main(runner.get_loop())
    except PostroadError as error:
        print(f"Error: {printable(str(error))}", file=sys.stderr)
    except Exception:
        print(printable(traceback.format_exc()), file=sys.stderr)
    return ExitCode.CANNOT_START
