# These run under Django, without pytest.
# ruff: noqa: PT027
from contextlib import suppress
from datetime import timedelta

from checks.elsewhere import create, fail, note, now, seen
from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.db import transaction
from django.tasks import default_task_backend, signals
from django.tasks.exceptions import InvalidTask, TaskResultDoesNotExist
from django.test import TestCase, TransactionTestCase, override_settings
from django.utils import timezone
from orders.models import Order

from postroad import TaskFailed
from postroad.integrations.django.backend import _declare_queues, _queue_tasks
from postroad.testing import Kit


class Backend(TransactionTestCase):
    def setUp(self):
        self.kit = self.enterContext(Kit())
        self.heard = []
        seen.clear()
        for signal in (signals.task_enqueued, signals.task_started, signals.task_finished):
            signal.connect(self.hear)
            self.addCleanup(signal.disconnect, self.hear)

    def hear(self, task_result, **_):
        self.heard.append((task_result.status, task_result.id))
        self.last = task_result

    def test_a_task_runs_with_its_signals(self):
        result = note.enqueue(1, (2,), task="three")
        call = {"task": "checks.elsewhere.note", "args": [1, [2]], "kwargs": {"task": "three"}}
        assert self.kit.sent("shop.tasks.default") == [call]
        self.kit.drain()
        assert seen == [((1, [2]), {"task": "three"})]
        assert self.heard == [(each, result.id) for each in ("READY", "RUNNING", "SUCCESSFUL")]
        assert self.last.return_value == "noted"

    def test_it_defers(self):
        assert default_task_backend.supports_defer
        for use_tz in (True, False):
            with self.settings(USE_TZ=use_tz):
                note.using(run_after=timezone.now() + timedelta(hours=1)).enqueue()
                self.kit.drain(skip="50m")
                assert not seen
                self.kit.drain(skip="11m")
                assert seen.pop() == ((), {})

    async def test_it_runs_async_tasks_on_their_queue(self):
        assert default_task_backend.supports_async_task
        await create.aenqueue(5)
        await self.kit.adrain()
        assert len(self.kit.sent("shop.tasks.mail")) == 1
        assert (await Order.objects.aget()).cents == 5

    def test_it_refuses_what_it_does_not_support(self):
        assert not default_task_backend.supports_priority
        assert not default_task_backend.supports_get_result
        for change in ({"priority": 1}, {"queue_name": "other"}):
            with self.assertRaises(InvalidTask):
                note.using(**change)
        with self.assertRaises(NotImplementedError):
            note.enqueue().refresh()

    def test_a_failure_is_retried_and_finishes_once(self):
        result = fail.enqueue()
        self.kit.drain()
        assert seen == [(attempt, result.id) for attempt in (1, 2, 3)]
        assert [status for status, _ in self.heard] == ["READY", *["RUNNING"] * 3, "FAILED"]
        assert self.last.errors[0].exception_class is KeyError
        assert [letter.error for letter in self.kit.dead()] == ["KeyError: 'gone'"]

    def test_only_a_task_is_called(self):
        for path in ("os.getpid", "checks.__main__.x", "checks.elsewhere.not_deployed_yet"):
            _queue_tasks["default", "default"].enqueue(path, [], {})
        self.kit.drain()
        ends = [(letter.error.partition(":")[0], letter.attempts) for letter in self.kit.dead()]
        assert ends == [("Reject", 1), ("Reject", 1), ("ImportError", 3)]

    def test_the_priority_option_gives_three_levels(self):
        options = {"priority": "normal", "concurrency": 1, "prefetch": 1}
        levels = settings.TASKS["default"] | {"QUEUES": ["levels"], "OPTIONS": options}
        with self.settings(TASKS=settings.TASKS | {"levels": levels}):
            for priority in (-1, -100, 0, 1, 100):
                note.using(backend="levels", queue_name="levels", priority=priority).enqueue(
                    priority
                )
            self.kit.drain()
        assert [priority for (priority,), _ in seen] == [1, 100, 0, -1, -100]

    def test_a_recover_option_is_kept(self):
        recovered = []
        options = {"attempts": 1, "recover": lambda message, error: recovered.append(type(error))}
        own = settings.TASKS["default"] | {"QUEUES": ["own"], "OPTIONS": options}
        with self.settings(TASKS=settings.TASKS | {"own": own}):
            fail.using(backend="own", queue_name="own").enqueue()
            self.kit.drain()
        assert recovered == [KeyError]

    def test_wrong_settings_name_their_remedy(self):
        for change, remedy in (
            ({"QUEUES": []}, "List them"),
            ({"OPTIONS": {"key": "task"}}, "@app.task"),
            ({"QUEUES": ["new"], "OPTIONS": {"debounce": 0}}, "unrelated tasks share"),
            ({"QUEUES": ["new"], "OPTIONS": {"tenant": "args"}}, "unrelated tasks share"),
            ({"QUEUES": ["new"], "OPTIONS": {"every": "1h"}}, "unrelated tasks share"),
            ({"QUEUES": ["new"], "OPTIONS": {"atempts": 1}}, "Did you mean 'attempts'"),
        ):
            with (
                self.settings(TASKS={"default": settings.TASKS["default"] | change}),
                self.assertRaisesMessage(ImproperlyConfigured, remedy),
            ):
                _declare_queues()


KEPT = settings.TASKS["default"] | {
    "QUEUES": ["kept", "too"],
    "OPTIONS": {"keep_result": True, "attempts": 2},
}


def kept(task):
    return task.using(backend="kept", queue_name="too")


@override_settings(TASKS=settings.TASKS | {"kept": KEPT})
class Results(TestCase):
    def setUp(self):
        self.kit = self.enterContext(Kit())

    def test_a_result_follows_its_task(self):
        later = timezone.now() + timedelta(hours=1)
        result = kept(note).using(run_after=later).enqueue(1, two=(2,))
        found = kept(note).get_result(result.id)
        assert (found.status, found.args, found.kwargs) == ("READY", [1], {"two": [2]})
        assert (found.task, found.attempts) == (result.task, 0)
        self.kit.drain(inline=True)
        result.refresh()
        assert (result.status, result.return_value, result.attempts) == ("SUCCESSFUL", "noted", 1)
        assert result.enqueued_at <= result.started_at <= result.finished_at

    def test_it_is_found_in_its_own_transaction_and_not_after_a_rollback(self):
        with suppress(KeyError), transaction.atomic():
            result = kept(note).enqueue()
            result.refresh()
            raise KeyError
        for result_id in (result.id, "", "a\nb", "x" * 1_000):
            with self.assertRaises(TaskResultDoesNotExist):
                kept(note).get_result(result_id)

    def test_a_failure_keeps_its_error(self):
        failed, unfit = kept(fail).enqueue(), kept(now).enqueue()
        self.kit.drain(inline=True)
        failed.refresh(), unfit.refresh()
        (error,) = failed.errors
        assert (failed.status, failed.attempts, error.exception_class) == ("FAILED", 2, KeyError)
        assert 'raise KeyError("gone")' in error.traceback
        assert (unfit.status, unfit.attempts) == ("FAILED", 1)

    def test_a_cancelled_task_has_failed(self):
        result = kept(note).enqueue()
        _queue_tasks["kept", "too"].receipt(result.id).cancel()
        result.refresh()
        assert (result.status, result.errors[0].exception_class) == ("FAILED", TaskFailed)

    async def test_an_async_task_sees_the_tests_transaction(self):
        result = await kept(create).aenqueue(5)
        await self.kit.adrain(inline=True)
        await result.arefresh()
        assert (result.status, await Order.objects.acount()) == ("SUCCESSFUL", 1)
