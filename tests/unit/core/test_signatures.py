"""A handler may be any callable, and takes the arguments that a direct call takes."""

import functools
import socket
import sys
from dataclasses import dataclass
from datetime import date

import pytest

from postroad import event
from postroad.core.errors import ConfigError, InvalidPayload
from tests.support.inline import work_until


@event("order.placed")
@dataclass
class Ordered:
    order_id: int

    def ship(self: "Ordered"): ...


def by_keyword(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, db="db", **kwargs)

    return wrapper


def by_item(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        if "db" not in kwargs:
            kwargs["db"] = "db"
        return function(*args, **kwargs)

    return wrapper


def by_name(**supplied):
    def decorate(function):
        @functools.wraps(function)
        def wrapper(*args, **kwargs):
            return function(*args, **supplied, **kwargs)

        return wrapper

    return decorate


def by_own_signature(function):
    @functools.wraps(function)
    def wrapper(day):
        return function(day, "db")

    return wrapper


def by_position(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function("db", *args, **kwargs)

    return wrapper


class ByObject:
    def __init__(self, function):
        functools.update_wrapper(self, function)
        self.function = function

    def __call__(self, *args, **kwargs):
        return self.function(*args, db="db", **kwargs)


def transparent(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


def run(app, seen, task, *args, **kwargs):
    task.enqueue(*args, **kwargs)
    work_until(app, lambda: seen)
    return seen.pop()


@pytest.mark.parametrize("has_default", [False, True])
@pytest.mark.parametrize(
    "supply",
    [
        by_keyword,
        by_item,
        by_name(db="db"),
        by_own_signature,
        ByObject,
        lambda function: transparent(by_keyword(function)),
        lambda function: functools.partial(function, db="db"),
    ],
)
def test_a_decorator_may_supply_an_argument(app, supply, has_default):
    seen = []

    def report(day: "date", db: socket.socket):
        seen.append((day, db))

    report.__defaults__ = (None,) if has_default else None
    assert run(app, seen, app.task("report")(supply(report)), date.min) == (date.min, "db")


def without_wraps(function):
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


def add_up(*numbers): ...


@pytest.mark.parametrize(
    ("function", "is_likely"),
    [
        (without_wraps(print), True),
        (by_position(without_wraps(print)), True),
        (add_up, False),
        (by_position(add_up), False),
    ],
)
def test_functools_wraps_is_named_where_it_is_likely_to_be_missing(app, function, is_likely):
    with pytest.raises(ConfigError, match="by position only") as refusal:
        app.task("report")(function)
    assert ("functools.wraps" in str(refusal.value)) == is_likely


def test_a_decorator_may_supply_the_first_argument(app):
    seen = []

    @app.task
    @by_position
    def report(db: "OnlyForTypeCheckers", day: date):  # noqa: F821
        seen.append((day, db))

    assert run(app, seen, report, date.min) == (date.min, "db")


def test_a_decorator_may_supply_an_argument_of_a_subscriber(app):
    seen = []
    app.on(Ordered)(by_keyword(lambda event, db: seen.append(db)))
    app.publish(Ordered(7))
    work_until(app, lambda: seen)
    assert seen == ["db"]


def test_a_decorator_may_add_parameters(app):
    seen = []

    def for_tenant(function):
        @functools.wraps(function)
        def wrapper(*args, tenant, **kwargs):
            seen.append((tenant, kwargs.pop("locale", "en"), function(*args, **kwargs)))

        return wrapper

    @app.task
    @for_tenant
    def report(day: date):
        return day

    assert run(app, seen, report, date.min, tenant="a") == ("a", "en", date.min)
    assert run(app, seen, report, date.min, tenant="a", locale="de") == ("a", "de", date.min)


@pytest.mark.parametrize("decorate", [transparent, by_keyword, functools.cache])
def test_a_decorated_task_still_refuses_a_missing_argument(app, decorate):
    @app.task
    @decorate
    def report(day: date, db=None): ...

    with pytest.raises(InvalidPayload, match="missing a required argument: 'day'"):
        report.enqueue()


class Mailer:
    def __init__(self):
        self.sent = []

    def send(self, day: "date"):
        self.sent.append(day)

    async def __call__(self, day: "date"):
        self.sent.append(day)


@pytest.mark.parametrize(
    "pick", [lambda m: m, lambda m: m.send, lambda m: functools.partial(Mailer.send, m)]
)
def test_an_object_or_its_method_may_be_a_task(app, pick):
    mailer = Mailer()
    assert run(app, mailer.sent, app.task("send")(pick(mailer)), date.min) == date.min


def test_a_static_method_or_a_bound_class_method_may_be_a_task(app):
    seen = []

    class Reports:
        @app.task
        @staticmethod
        def daily(day: date):
            seen.append(day)

        @classmethod
        def weekly(cls, day: date):
            seen.append(day)

    assert run(app, seen, Reports().daily, date.min) == date.min
    assert run(app, seen, app.task(Reports.weekly), date.max) == date.max


@pytest.mark.parametrize("decorate", [lambda function: function, transparent, classmethod])
def test_a_method_without_an_instance_is_refused_at_declaration(app, decorate):
    with pytest.raises(ConfigError, match=r"is the method .*Mailer\.send"):

        class Mailer:
            @app.task
            @decorate
            def send(self, to, subject=""): ...


def test_a_method_of_the_payload_may_be_a_handler(app):
    app.on(Ordered)(Ordered.ship)
    assert app.task(Ordered.ship).enqueue(Ordered(7)).id


def test_a_decorator_may_pass_a_keyword_argument_on_by_position(app):
    def reorder(function):
        @functools.wraps(function)
        def wrapper(**kwargs):
            return function(kwargs.pop("day"), **kwargs)

        return wrapper

    seen = []

    @app.task
    @reorder
    def report(day: date):
        seen.append(day)

    assert run(app, seen, report, date.min) == date.min


def test_an_object_that_is_a_generator_is_refused(app):
    class Pages:
        def __call__(self):
            yield

    with pytest.raises(ConfigError, match="is a generator"):
        app.task("pages")(Pages())


@pytest.mark.skipif(sys.version_info < (3, 14), reason="Annotations are lazy from Python 3.14.")
def test_lazy_annotations_may_name_what_is_defined_later_or_never(app):
    seen = []

    @app.task
    @transparent
    def report(days: list[Day] | None) -> OnlyForTypeCheckers:  # noqa: F821
        seen.append(days)

    @app.middleware
    def around(message: OnlyForTypeCheckers):  # noqa: F821
        yield

    @app.on(Ordered)
    def subscriber(event: OnlyForTypeCheckers): ...  # noqa: F821

    Day = date  # noqa: F841
    assert run(app, seen, report, [date.min]) == [date.min]
