"""The results of `django.tasks`.

A message's record has the status. What else Django asks for is kept in the record's `attachments`.
"""

from dataclasses import dataclass
from datetime import datetime
from typing import Any

import msgspec
from django.conf import settings
from django.tasks import TaskResultStatus
from django.tasks.base import TaskError
from django.utils import timezone
from django.utils.json import normalize_json
from msgspec import Struct

from postroad.core.codec import encoding
from postroad.core.envelope import is_label
from postroad.core.errors import InvalidResult
from postroad.core.results.status import Status, TaskFailed
from postroad.runtime.callers import BLOCKING, run_sync
from postroad.task import Task

_STATUSES = {
    "waiting": TaskResultStatus.READY,
    "running": TaskResultStatus.RUNNING,
    "done": TaskResultStatus.SUCCESSFUL,
}


class KeptCall(Struct):
    """A task and its arguments, stored as the attachment "call". Never remove or rename a field."""

    task: str
    args: list[Any]
    kwargs: dict[str, Any]
    priority: int
    run_after: datetime | None


@dataclass(frozen=True)
class KeptResult:
    """All that the store has about one call of a Django task."""

    call: KeptCall
    status: Status[Any]
    error: Any
    """The `TaskError` with which it was last given up, if that is known."""

    def fields(self) -> dict[str, object]:
        """The fields of Django's `TaskResult` that change as the task runs."""
        status, errors = self.status, []
        if status.state not in _STATUSES:
            error = TaskError(
                exception_class_path="postroad.TaskFailed", traceback=str(TaskFailed(status))
            )
            errors = [self.error if self.error and status.state == "dead" else error]
        return {
            "status": _STATUSES.get(status.state, TaskResultStatus.FAILED),
            "enqueued_at": django_time(status.enqueued_at),
            "started_at": django_time(status.started_at),
            "finished_at": django_time(status.finished_at),
            "errors": errors,
            "worker_ids": ["unknown"] * status.attempt,  # Django counts attempts by these.
            "_return_value": status.result,
        }


def keep_call(queue_task: Task[..., Any], result: Any) -> None:
    task = result.task
    run_after = task.run_after and task.run_after.astimezone()
    call = KeptCall(task.module_path, result.args, result.kwargs, task.priority, run_after)
    _attach(queue_task, result.id, "call", call)


def keep_error(queue_task: Task[..., Any], result_id: str, error: Any) -> None:
    _attach(queue_task, result_id, "error", error)


def find(queue_task: Task[..., Any], result_id: str) -> KeptResult | None:
    if not is_label(result_id):
        return None
    read = queue_task._results.status_and_attachments(BLOCKING, queue_task.receipt(result_id))
    status, bodies = run_sync(read)
    if "call" not in bodies:
        return None
    error = TaskError(**msgspec.json.decode(bodies["error"])) if "error" in bodies else None
    return KeptResult(msgspec.json.decode(bodies["call"], type=KeptCall), status, error)


def to_json_value(returned: object) -> Any:
    try:
        return normalize_json(returned)
    except (TypeError, ValueError) as error:  # Another attempt would only repeat the task's work.
        raise InvalidResult(
            f"Cannot keep the result: {error}. Return only JSON values: None, booleans, numbers,"
            " strings, lists and dicts."
        ) from None


def django_time(moment: datetime | None) -> datetime | None:
    """Without USE_TZ, Django's times are naive."""
    return moment if settings.USE_TZ or moment is None else timezone.make_naive(moment)


def _attach(queue_task: Task[..., Any], result_id: str, name: str, value: object) -> None:
    receipt, body = queue_task.receipt(result_id), encoding.encode(value)
    run_sync(queue_task._results.attach(BLOCKING, receipt, name, body))
