"""Support for programs that gevent has monkey-patched. Other programs never import this module."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

import gevent
from gevent.event import Event
from gevent.selectors import GeventSelector

from postroad.runtime.threads import run_blocking

T = TypeVar("T")


class GreenEventLoop(asyncio.SelectorEventLoop):
    """The I/O thread's loop. It must be created on that thread.

    The threads that it starts, such as pika's and those that run botocore, are greenlets on the I/O
    thread. They can run only because this loop waits in gevent's selector.
    """

    def __init__(self) -> None:
        super().__init__(GeventSelector())

    def run_in_executor(self, executor: Any, func: Any, *args: Any) -> Any:  # type: ignore[override]
        # At exit, the main thread would try to join the greenlets of asyncio's own pool.
        return self.create_task(run_blocking(func, *args))


def wait(future: Future[Any], timeout: float) -> None:
    """Let other greenlets run until another thread finishes the future, or the time is up."""
    done, hub = Event(), gevent.get_hub()
    future.add_done_callback(lambda _: hub.loop.run_callback_threadsafe(done.set))
    if not future.done():
        done.wait(max(timeout, 0))


def call_on_real_thread(function: Callable[..., T], *args: object) -> T:
    """Let other greenlets run during a call that blocks in C code."""

    def call() -> tuple[Any, Exception | None]:
        try:
            return function(*args), None
        except Exception as error:  # gevent would print an exception that it saw.
            return None, error

    result: T
    result, error = gevent.get_hub().threadpool.apply(call)
    if error is not None:
        raise error
    return result
