import sqlite3
import warnings
from contextlib import suppress

from checks.tasks import Approved, approval, aquery, count, fail_after_the_commit, note, query, seen
from django.db import transaction
from django.test import TestCase, TransactionTestCase
from mysite.bus import app
from orders.models import Order
from orders.tasks import charge

from postroad import TaskFailed
from postroad.testing import Kit


class WithKit:
    def setUp(self):
        self.kit = self.enterContext(Kit())
        seen.clear()

    def noted(self):
        return [arguments["value"] for arguments in self.kit.sent(note)]


def is_closed(db):
    with suppress(sqlite3.ProgrammingError):
        return db.total_changes is None
    return True


class Atomic(WithKit, TransactionTestCase):
    def test_a_send_waits_for_the_outermost_commit(self):
        with transaction.atomic():
            with transaction.atomic():
                note.enqueue(1)
            assert self.noted() == []
        assert self.noted() == [1]

    def test_a_rollback_takes_back_its_own_sends(self):
        with transaction.atomic():
            note.enqueue(1)
            with suppress(KeyError), transaction.atomic():
                note.enqueue(2)
                raise KeyError
            note.enqueue(3)
        with suppress(KeyError), transaction.atomic(), app.batch():
            note.enqueue(4)
            raise KeyError
        assert self.noted() == [1, 3]

    def test_records_follow_the_commit(self):
        with transaction.atomic():
            approved, cancelled = approval.enqueue(), approval.enqueue()
            with suppress(KeyError), transaction.atomic():
                lost = approval.enqueue()
                approved.signal(Approved("nobody"))
                approved.cancel()
                raise KeyError
            with self.assertRaises(TaskFailed):  # noqa: PT027
                lost.signal(Approved("ann"))
            assert approved.status().state == "unknown"
        assert (approved.status().state, lost.status().state) == ("waiting", "unknown")
        self.kit.drain()
        with transaction.atomic():
            approved.signal(Approved("ann"))
            cancelled.cancel()
            early = approval.enqueue()
            early.signal(Approved("bob"))
        self.kit.drain(skip=0)
        assert (approved.result(), early.result()) == ("ann", "bob")
        assert cancelled.status().state == "cancelled"

    def test_a_send_in_atomic_does_not_mark_a_once_message_done(self):
        fail_after_the_commit.enqueue(explicit=False)
        self.kit.drain()
        assert [attempt for attempt in seen if attempt] == [1, 2]

    def test_but_an_explicit_transaction_does(self):
        fail_after_the_commit.enqueue(explicit=True)
        self.kit.drain()
        assert (sorted(seen), self.kit.dead()) == ([0, 1], [])


class Connections(WithKit, TransactionTestCase):
    def test_they_are_closed_after_a_handler(self):
        query.enqueue(fail=False)
        self.kit.drain()
        assert [is_closed(db) for _, db in seen] == [True]

    def test_and_after_one_that_fails(self):
        query.enqueue(fail=True)
        self.kit.drain()
        assert [is_closed(db) for _, db in seen] == [True]

    def test_each_async_call_has_its_own(self):
        aquery.enqueue()
        aquery.enqueue()
        self.kit.drain()
        assert len({thread for thread, _ in seen}) == 2
        assert [is_closed(db) for _, db in seen] == [True, True]


class NeverCommitted(WithKit, TestCase):
    def test_a_plain_send_counts_at_once(self):
        note.enqueue(1)
        with warnings.catch_warnings(action="error", category=RuntimeWarning):
            self.kit.drain()
        assert seen == [1]

    def test_a_send_in_atomic_counts_with_the_callbacks(self):
        with self.captureOnCommitCallbacks(execute=True), transaction.atomic():
            note.enqueue(1)
            transaction.on_commit(lambda: note.enqueue(2))
        assert self.noted() == [1, 2]

    def test_and_not_without_them(self):
        with transaction.atomic():
            note.enqueue(1)
        assert self.noted() == []
        with self.assertWarnsRegex(RuntimeWarning, "not handled. Drain with inline=True"):
            self.kit.drain()

    def test_a_plain_drain_warns_that_handlers_do_not_see_the_tests_rows(self):
        query.enqueue(fail=False)
        with self.assertWarnsRegex(RuntimeWarning, "the test's rows. Drain with inline=True"):
            self.kit.drain()

    async def test_an_async_drain_leaves_the_tests_connection_open(self):
        await Order.objects.acreate(cents=1)
        await aquery.aenqueue()
        await self.kit.adrain()
        assert (len(seen), await Order.objects.acount()) == (1, 1)


class Inline(WithKit, TestCase):
    def test_handlers_see_the_tests_rows_and_the_test_sees_theirs(self):
        order = Order.objects.create(cents=5)
        with transaction.atomic():
            charge.enqueue(order.pk)
        count.enqueue()
        self.kit.drain(inline=True, twice=True)
        assert (Order.objects.get().paid, seen, self.kit.dead()) == (5, [1, 1], [])

    def test_each_commit_hook_runs_once_unless_it_was_rolled_back(self):
        with self.captureOnCommitCallbacks(execute=True):
            transaction.on_commit(lambda: note.enqueue(1))
        with suppress(KeyError), transaction.atomic():
            transaction.on_commit(lambda: note.enqueue(0))
            note.enqueue(0)
            raise KeyError
        with self.captureOnCommitCallbacks(execute=True) as callbacks:
            transaction.on_commit(send := lambda: note.enqueue(2))
            self.kit.drain(inline=True)
        assert (sorted(seen), self.noted(), callbacks) == ([1, 2], [1, 2], [send])

    def test_a_handlers_transaction_counts_before_its_retry(self):
        fail_after_the_commit.enqueue(explicit=True)
        self.kit.drain(inline=True)
        assert (seen, self.kit.dead()) == ([1, 0], [])

    def test_a_receipt_finds_its_message_once_its_block_has_ended(self):
        with transaction.atomic():
            approved = approval.enqueue()
        with transaction.atomic():  # As in a later request, with ATOMIC_REQUESTS.
            with transaction.atomic():
                cancelled = approval.enqueue()
            assert (approved.status().state, cancelled.status().state) == ("waiting", "unknown")
        with suppress(KeyError), transaction.atomic():
            lost = approval.enqueue()
            raise KeyError
        cancelled.cancel()
        approved.signal(Approved("ann"))
        self.kit.drain(inline=True, skip=0)
        assert (cancelled.status().state, lost.status().state) == ("cancelled", "unknown")
        assert (approved.result(), len(self.kit.sent(approval))) == ("ann", 2)

    async def test_in_an_async_test(self):
        order = await Order.objects.acreate(cents=5)
        await charge.aenqueue(order.pk)
        await count.aenqueue()
        await self.kit.adrain(inline=True)
        assert ((await Order.objects.aget()).paid, seen) == (5, [1])
