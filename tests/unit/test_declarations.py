"""Mistakes in what an app declares or sends, and what they are told."""

from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

import pytest

import postroad
from postroad import App, Retry, current, event, use_tid
from postroad.core.durations import to_seconds


@event("order.created", key="order_id")
@dataclass
class Created:
    order_id: int


@event("user.joined")
@dataclass
class Joined:
    name: str


def charge(order_id: int, cents: int = 0):
    return order_id + cents


def test_the_public_api_is_exactly_this():
    assert sorted(postroad.__all__) == [
        *("App", "Breaker", "Message", "QueueFull", "Receipt", "Reject", "Retry", "Snooze"),
        *("Status", "Task", "TaskFailed", "aresults", "current", "event", "results", "sleep"),
        *("use_tid", "wait_for"),
    ]


def test_declaring_does_no_io(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    app = App("shop")
    task = app.task(charge)
    assert list(tmp_path.iterdir()) == []
    task.enqueue(1)
    assert (tmp_path / "postroad.db").exists()


def test_a_task_is_still_its_function(app):
    task = app.task("card.charge")(charge)
    assert (task(1, cents=2), task.__name__, repr(task)) == (3, "charge", "<Task shop.card.charge>")


@pytest.mark.parametrize(
    ("options", "told"),
    [
        ({"atempts": 3}, "'atempts' is not an option of a task. Did you mean 'attempts'"),
        ({"max_retries": 3}, "Give attempts="),
        ({"start": "now"}, "'start' is not an option of a task"),
        ({"attempts": 0}, "attempts=0 is not allowed"),
        ({"attempts": True}, "attempts=True is not allowed"),
        ({"timeout": "soon"}, "timeout='soon' is not a duration"),
        ({"timeout": float("nan")}, "timeout=nan is out of range"),
        ({"lease": 0.01}, "Give 0.5 s to"),
        ({"min_backoff": 5, "max_backoff": 1}, "min_backoff=5 is longer than max_backoff=1"),
        ({"ack": "early"}, "Give 'after' or 'before'"),
        ({"ack": "before", "attempts": 1}, "cannot go with ack"),
        ({"ack": "before", "key": "order_id"}, "order needs the ack after the handler"),
        ({"ack": "before", "once": True}, "once=True cannot go with ack"),
        ({"once": "order"}, "once='order' is not a parameter"),
        ({"once_for": "1d"}, "means nothing without once="),
        ({"rate": 100}, "is not a rate"),
        ({"rate": "0/s"}, "is not a rate"),
        ({"breaker": 5}, r"Give a Breaker\("),
        ({"when_full": "block"}, "means nothing without max_depth="),
        ({"cron": "every day"}, "is not a schedule"),
        ({"cron": "0 0 30 2 *"}, "is not a schedule"),
        ({"cron": "* * * * *", "timezone": "Paris"}, "is not a time zone"),
        ({"cron": "* * * * *"}, "a tick has no value for order_id"),
        ({"key": "orderid"}, "Did you mean 'order_id'"),
        ({"recover": lambda: None}, r"takes \(message, error\)"),
    ],
)
def test_a_wrong_task_option_is_refused(app, options, told):
    with pytest.raises(ValueError, match=told):
        app.task(**options)(charge)


def test_a_celery_call_leads_to_enqueue(app):
    with pytest.raises(AttributeError, match=r"no attribute 'delay'. Send it with \.enqueue"):
        app.task(charge).delay(7)


@pytest.mark.parametrize(
    ("name", "remedy"),
    [("countdown", "Give delay="), ("eta", "Give at="), ("dely", "'delay'"), ("queue", "expires")],
)
def test_an_unknown_option_of_a_send_leads_to_the_right_one(app, name, remedy):
    with pytest.raises(TypeError, match=f"'{name}' is not an option of using.*{remedy}"):
        app.task(charge).using(**{name: 5})


def test_enqueueing_a_schedule_leads_to_save_or_using(app):
    task = app.task(charge)
    with pytest.raises(AttributeError, match=r"no attribute 'enqueue'.*\.save\(.*using\(delay="):
        task.schedule("acme", every="1h").enqueue(7)


def test_an_option_that_is_turned_off_is_as_if_it_were_not_given(app):
    app.task(ack="before", retry_on=None, once=False, key=None, debounce=None)(charge)
    with pytest.raises(ValueError, match="attempts=None cannot go with ack="):
        app.task(ack="before", attempts=None)


@pytest.mark.parametrize(
    ("mistake", "told"),
    [
        (lambda app: App("my shop"), "cannot name an app"),
        (lambda app: app.task("a..b")(charge), "cannot name a task"),
        (lambda app: app.task("t")(lambda *ids: None), "by position only"),
        (lambda app: app.task("t")(lambda n, /: None), "by position only"),
        (lambda app: app.task("t")(lambda: (yield)), "is a generator"),
        (lambda app: [app.task(charge), app.task(charge)], "would share the queue shop.charge"),
        (lambda app: app.on(charge), "'charge' is not an event class"),
        (lambda app: app.on(Created, Joined), "needs a name for its queue"),
        (lambda app: app.on(Created, Joined, group="g")(print), "must share a topic"),
        (lambda app: app.on(Created, key="order_id"), "takes its key from @event"),
        (lambda app: app.on(Created)(lambda: None), "Give it one parameter"),
        (lambda app: app.on(Joined, ordered=True)(charge), "has no key to order by"),
        (lambda app: app.on(Created, ack="before")(charge), "Pass ordered=False"),
        (lambda app: app.on(Created, start=datetime.fromisoformat("2026-01-01")), "time zone"),
        (lambda app: app.on(Created, once="id")(charge), "once='id' is not a field of Created"),
        (lambda app: postroad.Breaker(failures=0), "failures=0 is not allowed"),
        (lambda app: app.transaction("sqlite:///shop.db"), "cannot join a builtins.str"),
        (lambda app: event(Created), "needs a name"),
        (lambda app: event("a.b")(type("Plain", (), {})), "with @event above @dataclass"),
        (lambda app: event("a.b", key="nme")(Joined), "Did you mean 'name'"),
        (lambda app: app.publish({"order_id": 1}), "'dict' is not an event class"),
        (lambda app: app.publish(Created), "Publish an instance"),
        (lambda app: app.publish(type("Sub", (Created,), {})(1)), "'Sub' is not an event class"),
        (lambda app: app.publish(Created(1), id="a\nb"), "cannot be a message id"),
        (
            lambda app: app.task(key="order_id")(charge).using(delay=1),
            "no place in its key's order",
        ),
        (lambda app: app.task(charge).using(delay=1, at=datetime.now(UTC)), "Give one"),
        (lambda app: app.task(charge).using(delay=-1), "out of range"),
        (lambda app: app.lifespan(lambda: None), "with one yield"),
        (lambda app: app.middleware(contextmanager(lambda m: (yield))), "no @contextmanager"),
        (lambda app: use_tid("").__enter__(), "cannot be a TID"),
        (lambda app: Retry("later"), "not a duration"),
    ],
)
def test_a_mistake_is_refused_with_its_remedy(app, mistake, told):
    with pytest.raises(ValueError, match=told):
        mistake(app)


def test_current_needs_a_handler():
    with pytest.raises(RuntimeError, match="outside a handler"):
        current()


@pytest.mark.parametrize(
    "given",
    [90, 90.0, "90", "90s", "1.5m", "1m30s", " 1 min 30 s ", "90000ms", timedelta(seconds=90)],
)
def test_durations_come_in_many_forms(given):
    assert to_seconds("delay", given) == 90


@pytest.mark.parametrize("given", ["", "1h30", "1,5s", "5M", "s", "-1s", None, True])
def test_an_unclear_duration_is_refused(given):
    with pytest.raises(ValueError, match="not a duration"):
        to_seconds("delay", given)
