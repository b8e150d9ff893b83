"""`@app.headers`. tests/contract/test_headers.py follows them through each broker."""

import asyncio
from contextvars import ContextVar
from dataclasses import dataclass
from enum import StrEnum

import pytest

from postroad import current, event

locale = ContextVar("locale", default="en")


@event("headers.seen")
@dataclass
class Seen:
    pass


class Plan(StrEnum):
    PAID = "paid"


def test_each_send_asks_every_function_in_the_senders_context(app, postroad_kit):
    seen = []
    app.headers(lambda: {"locale": "none", "plan": Plan.PAID})
    app.headers(lambda: {"locale": locale.get()})
    work = app.task("work")(lambda: seen.append(current().headers))
    app.on(Seen)(lambda _: seen.append(current().headers))

    async def send(value, call):
        locale.set(value)
        await call()

    asyncio.run(send("fr", work.aenqueue))
    asyncio.run(send("it", lambda: app.apublish(Seen())))
    with app.batch():
        work.enqueue()
    postroad_kit.drain()
    assert sorted(each.pop("locale") for each in seen) == ["en", "fr", "it"]
    assert seen == [{"plan": "paid"}] * 3


def test_only_a_step_inherits_headers(app, postroad_kit):
    given, seen = {"user": "ann", "locale": "fr"}, {}
    app.headers(lambda: given)
    note = app.task("note")(lambda sender: seen.update({sender: current().headers}))
    app.task("task")(lambda: note.enqueue("task")).enqueue()

    @app.workflow
    def flow() -> None:
        note.enqueue("workflow").result()

    flow.enqueue()
    given = {"locale": "en"}
    postroad_kit.drain()
    assert seen == {"task": {"locale": "en"}, "workflow": {"user": "ann", "locale": "en"}}


@pytest.mark.parametrize(
    ("returned", "error"),
    [
        (None, "returned NoneType. Return a dict"),
        ({"user": 7}, "int for 'user', but a header is a str"),
        ({7: "x"}, "the name 7"),
        ({"": "x"}, "1 to 100 bytes"),
        ({"a\nb": "x"}, "without control characters"),
        ({"é" * 51: "x"}, "1 to 100 bytes"),
        ({"user": "secret \udc80"}, "lone surrogate in 'user'"),
        ({"a": "", "token": "secret" + "é" * 4_091}, "8,194 bytes, over .* largest is 'token'"),
        (dict.fromkeys(map(str, range(257)), ""), "257 headers"),
    ],
)
def test_headers_that_cannot_travel_stop_the_send(app, postroad_kit, returned, error):
    app.headers(lambda: returned)
    work = app.task("work")(lambda: None)
    with pytest.raises(TypeError, match=error) as raised:
        work.enqueue()
    assert "secret" not in str(raised.value)
    assert postroad_kit.sent(work) == []


def test_only_a_plain_function_without_parameters_is_taken(app):
    async def is_async():
        return {}

    for function in (is_async, lambda message: {}, {"locale": "fr"}):
        with pytest.raises(ValueError, match="plain `def` function without parameters"):
            app.headers(function)
