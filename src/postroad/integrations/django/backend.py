"""A backend for `django.tasks`, which came with Django 6."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from django.core.exceptions import ImproperlyConfigured
from django.tasks import Task as DjangoTask
from django.tasks import TaskContext, TaskResult, TaskResultStatus, signals, task_backends
from django.tasks.backends.base import BaseTaskBackend
from django.tasks.base import TaskError
from django.tasks.exceptions import TaskResultDoesNotExist
from django.utils import timezone
from django.utils.module_loading import import_string

from postroad.core.envelope import new_id
from postroad.core.errors import ConfigError, PostroadError, Reject
from postroad.core.message import Message, current
from postroad.core.priorities import Priority
from postroad.core.text import format_traceback
from postroad.integrations.django import _results
from postroad.integrations.django._settings import project_app
from postroad.task import Task
from postroad.telemetry.history import process_name

__all__ = ["TaskBackend"]

_queue_tasks: dict[tuple[str, str], Task[..., Any]] = {}
"""The Postroad task behind each queue, by backend alias and queue name. These are kept apart from
the backends, because Django makes a new backend for each thread."""


class TaskBackend(BaseTaskBackend):  # type: ignore[misc]
    """Runs `django.tasks` on Postroad. Name this class as the `BACKEND` in the `TASKS` setting.

    Each name in `QUEUES` becomes the queue `<app>.tasks.<name>`. `OPTIONS` takes the options of
    `@app.task`, and applies them to each of those queues.
    """

    supports_defer = True
    supports_async_task = True

    @property
    def supports_priority(self) -> bool:
        return self.options.get("priority") is not None

    def enqueue(self, task: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        self.validate_task(task)
        result = self._result(task, new_id(), args, kwargs)
        # Without USE_TZ, `run_after` is a naive local time.
        at = task.run_after and task.run_after.astimezone()
        level = _level_of(task.priority)
        queue_task = self._queue_task(task.queue_name).using(id=result.id, at=at, priority=level)
        queue_task.enqueue(task.module_path, result.args, result.kwargs)
        if self.supports_get_result:
            _results.keep_call(queue_task, result)
        signals.task_enqueued.send(type(self), task_result=result)
        return result

    @property
    def supports_get_result(self) -> bool:
        return bool(self.options.get("keep_result"))

    def get_result(self, result_id: str) -> Any:
        if not self.supports_get_result:
            raise NotImplementedError(
                f'TASKS[{self.alias!r}] keeps no results. Add "keep_result": True to its OPTIONS.'
            )
        for queue in sorted(self.queues):
            if kept := _results.find(self._queue_task(queue), result_id):
                call = kept.call
                task = _load(call.task).using(
                    backend=self.alias,
                    queue_name=queue,
                    priority=call.priority if self.supports_priority else 0,
                    run_after=_results.django_time(call.run_after),
                )
                result = self._result(task, result_id, call.args, call.kwargs)
                return _update(result, **kept.fields())
        raise TaskResultDoesNotExist(result_id)

    def _queue_task(self, queue: str) -> Task[..., Any]:
        if known := _queue_tasks.get((self.alias, queue)):
            return known

        def run(task: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
            """A call of the django.tasks task with this import path."""
            return self._run(self._attempt(current(), queue))

        def give_up(message: Message, error: BaseException) -> object:
            if self.supports_get_result:
                with suppress(PostroadError):  # The result then has only the error's text.
                    _results.keep_error(self._queue_task(queue), message.id, _task_error(error))
            with suppress(Exception):  # It may be given up because its task cannot be found.
                self._fail(self._attempt(message, queue), error)
            recover = self.options.get("recover")
            return recover and recover(message, error)

        for option in ("debounce", "every", "tenant"):
            if self.options.get(option) is not None:
                raise ConfigError(
                    f"TASKS[{self.alias!r}] has {option}= in its OPTIONS, but unrelated tasks share"
                    " its queues. Remove it, or declare that task with @app.task."
                )
        declare = project_app().task(f"tasks.{queue}", **{**self.options, "recover": give_up})
        return _queue_tasks.setdefault((self.alias, queue), declare(run))

    def _run(self, result: Any) -> Any:
        """Call the task, and return the value to keep."""
        signals.task_started.send_robust(type(self), task_result=result)
        context = [TaskContext(task_result=result)] if result.task.takes_context else []
        value = result.task.call(*context, *result.args, **result.kwargs)
        kept = _results.to_json_value(value) if self.supports_get_result else None
        self._finish(_update(result, _return_value=value), TaskResultStatus.SUCCESSFUL)
        return kept

    def _fail(self, result: Any, error: BaseException) -> None:
        result.errors.append(_task_error(error))
        self._finish(result, TaskResultStatus.FAILED)

    def _finish(self, result: Any, status: Any) -> None:
        _update(result, status=status, finished_at=timezone.now())
        # A receiver that raises must not make finished work run again, hence `send_robust`.
        signals.task_finished.send_robust(type(self), task_result=result)

    def _attempt(self, message: Message, queue: str) -> Any:
        call, now = message.payload, timezone.now()
        task = _load(call["task"]).using(backend=self.alias, queue_name=queue)
        return _update(
            self._result(task, message.id, call["args"], call["kwargs"]),
            status=TaskResultStatus.RUNNING,
            enqueued_at=_results.django_time(message.published_at),
            started_at=now,
            last_attempted_at=now,
            # Django counts attempts by these, and earlier workers are not recorded.
            worker_ids=[*["unknown"] * (message.attempt - 1), process_name()],
        )

    def _result(self, task: Any, id: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        return TaskResult(
            task=task,
            id=id,
            status=TaskResultStatus.READY,
            enqueued_at=timezone.now(),
            started_at=None,
            last_attempted_at=None,
            finished_at=None,
            args=args,
            kwargs=kwargs,
            backend=self.alias,
            errors=[],
            worker_ids=[],
        )


def _declare_queues() -> None:
    for backend in task_backends.all():
        if not isinstance(backend, TaskBackend):
            continue
        where = f"TASKS[{backend.alias!r}]"
        if not backend.queues:
            raise ImproperlyConfigured(
                f"{where} has no QUEUES, but a worker must know which to take from. List them."
            )
        for option in backend.options.keys() & {"key", "cron"}:
            raise ImproperlyConfigured(
                f"{where} has the option {option!r}, which cannot apply to a whole queue of tasks."
                " Declare that task with @app.task."
            )
        try:
            for queue in sorted(backend.queues):
                backend._queue_task(queue)
        except ConfigError as error:
            raise ImproperlyConfigured(f"{where} cannot be used. {error}") from None


def _level_of(priority: int) -> Priority | None:
    """The level for one of Django's priorities. Its default of 0 gets the level in `OPTIONS`."""
    if priority == 0:
        return None
    return "high" if priority > 0 else "low"


def _load(path: str) -> Any:
    """An ImportError is tried again: the task may be one that only the next deploy has."""
    task = None if "__main__" in path.split(".") else import_string(path)
    if not isinstance(task, DjangoTask):
        raise Reject(f"{path} is not a django.tasks task in a module that a worker can import")
    return task


def _task_error(error: BaseException) -> Any:
    path = f"{type(error).__module__}.{type(error).__qualname__}"
    return TaskError(exception_class_path=path, traceback=format_traceback(error))


def _update(result: Any, **fields: object) -> Any:
    for name, value in fields.items():
        object.__setattr__(result, name, value)  # It is frozen, and Django's backends do the same.
    return result
