"""The test's thread under Django, whose `TestCase` wraps each test in a transaction."""

import asyncio
import warnings
import weakref
from collections.abc import Callable, Coroutine, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any
from unittest.mock import patch

from asgiref.sync import async_to_sync, sync_to_async
from django.db import connections
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.backends.signals import connection_created

from postroad.core.log import log
from postroad.testing._environment import KitEnvironment
from postroad.testing._inline import OwnThread, T


class DjangoThread(OwnThread):
    """Leaves the threads to asgiref, so that an async handler's queries reach the test's too."""

    def __init__(self, runner: asyncio.Runner) -> None:
        super().__init__(runner)
        # Weak, because `KitOutbox` knows of a rollback only by Django's dropping the hooks.
        self._hooks: list[weakref.ref[_CommitHook]] = []

    def noting_commit_hooks(self) -> AbstractContextManager[object]:
        original = BaseDatabaseWrapper.on_commit

        def on_commit(db: Any, func: Any, robust: bool = False) -> None:
            if db.in_atomic_block and callable(func):
                func = _CommitHook(db, func, robust)
                self._hooks.append(weakref.ref(func))
            original(db, func, robust)

        return patch.object(BaseDatabaseWrapper, "on_commit", on_commit)

    def run(self, drain: Callable[[], Coroutine[Any, Any, None]]) -> None:
        async_to_sync(drain)()

    async def call(self, function: Callable[[], T]) -> T:
        return await sync_to_async(function)()

    def run_commit_hooks(self) -> None:
        while self._hooks:
            if (hook := self._hooks.pop(0)()) and hook.is_waiting():
                hook.run_early()

    def hooks_of_ended_blocks(self) -> list[Callable[[], None]]:
        hooks = [hook for each in self._hooks if (hook := each()) and hook.is_ours()]
        return [hook.run_early for hook in hooks if hook.is_waiting() and hook.block_has_ended()]

    def watch_plain_drain(self, environment: KitEnvironment) -> AbstractContextManager[None]:
        databases = connections.all(initialized_only=True)
        never_commits = any(each._from_testcase for db in databases for each in db.atomic_blocks)
        return self._warning_of_misses(environment) if never_commits else nullcontext()

    @contextmanager
    def _warning_of_misses(self, environment: KitEnvironment) -> Iterator[None]:
        deliveries, misses = environment.broker.deliveries, set()

        def note_connection(**_: object) -> None:
            misses.add("Handlers used connections of their own, which do not see the test's rows.")

        connection_created.connect(note_connection)
        try:
            yield
        finally:
            connection_created.disconnect(note_connection)
        did_nothing = environment.broker.deliveries == deliveries
        waiting = [hook for each in self._hooks if (hook := each()) and hook.is_waiting()]
        if any(did_nothing or hook.is_ours() for hook in waiting):
            misses.add("What was sent in atomic() or from on_commit() was not handled.")
        if misses:
            text = f"This test's transaction never commits. {' '.join(sorted(misses))}"
            warnings.warn(f"{text} Drain with inline=True.", RuntimeWarning, stacklevel=4)


class _CommitHook:
    """A callback of `on_commit` that knows whether it has run.

    Django does not, because `captureOnCommitCallbacks` leaves the callbacks that it runs in place.
    """

    def __init__(self, db: Any, function: Callable[[], object], robust: bool) -> None:
        self._db, self._function, self._robust = db, function, robust
        self._has_run = self._ran_early = False
        self._outermost = next((b for b in db.atomic_blocks if not b._from_testcase), None)

    def __call__(self) -> object:
        self._has_run = True
        return None if self._ran_early else self._function()

    def __eq__(self, other: object) -> bool:
        return other is self or other == self._function

    def __hash__(self) -> int:
        return hash(self._function)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._function, name)

    def is_ours(self) -> bool:
        return str(getattr(self._function, "__module__", "")).startswith("postroad.")

    def is_waiting(self) -> bool:
        """False once it has run, or has been rolled back."""
        return not self._has_run and any(each is self for _, each, _ in self._db.run_on_commit)

    def block_has_ended(self) -> bool:
        """Whether only the test's own transaction keeps it from running."""
        blocks = list(self._db.atomic_blocks)
        return any(each._from_testcase for each in blocks) and self._outermost not in blocks

    def run_early(self) -> None:
        self._has_run = self._ran_early = True
        try:
            self._function()
        except Exception:
            if not self._robust:
                raise
            log.exception("A robust on_commit() callback failed")
