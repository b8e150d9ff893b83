"""A value arrives as it was sent, or is refused at the send."""

import enum
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

import attrs
import msgspec
import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st

from postroad import current, event
from postroad.core.codec import ArgumentsCodec, Codec
from postroad.core.envelope import to_key
from tests.support.inline import ready, work_until


class Colour(enum.Enum):
    RED = "red"


@dataclass(eq=False)
class Line:
    price: float | None


class Card(pydantic.BaseModel, strict=True):
    expires: date
    secret: pydantic.SecretStr | None = None


def taking(annotation):
    def task(value): ...

    task.__annotations__["value"] = annotation
    return ArgumentsCodec("shop.task", task)


def nested(depth):
    value = []
    for _ in range(depth - 1):
        value = [value]
    return value


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (date, date(2026, 3, 1)),
        (datetime, datetime(2026, 3, 1, 9, 30, 0, 7, UTC)),
        (timedelta, timedelta(days=2, microseconds=1)),
        (Decimal, Decimal("1.10")),
        (UUID, UUID(int=7)),
        (bytes, b"\x00\xff"),
        (Colour, Colour.RED),
        (int, 2**70),
        (str, "\0 é \U0001f4e6"),
        (tuple[int, str], (1, "a")),
        (set[int], {1, 2}),
        (dict[int, str], {1: "a"}),
        (Card, Card(expires=date(2030, 1, 1))),
        (list[Card], [Card(expires=date(2030, 1, 1))]),
        (Any, nested(199)),
        (str, "[" * 1_000),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_value_arrives_as_sent(annotation, value):
    codec = taking(annotation)
    arrived = codec.decode(codec.encode({"value": value}))["value"]
    assert (arrived, type(arrived)) == (value, type(value))


def test_what_only_compares_unequal_is_not_refused():
    twice_today = datetime(2026, 10, 25, 2, 30, tzinfo=ZoneInfo("Europe/Berlin"), fold=1)
    assert (
        taking(datetime).encode({"value": twice_today}) == b'{"value":"2026-10-25T02:30:00+01:00"}'
    )
    assert taking(Sequence[Line]).encode({"value": (Line(1.5),)}) == b'{"value":[{"price":1.5}]}'


@pytest.mark.parametrize(
    ("annotation", "value", "told"),
    [
        (int, "7", r"Expected `int`, got `str` - at `\$.value`"),
        (float, float("nan"), "NaN"),
        (list[Line], [Line(float("inf"))], r"value\[0\].price is inf but would arrive as None"),
        (Any, Decimal("1.10"), r"is Decimal\('1.10'\) but would arrive as '1.10'"),
        (Any, {1: "a"}, "would arrive as {'1': 'a'}"),
        (str, date(2026, 3, 1), "would arrive as '2026-03-01'"),
        (Any, object(), "JSON cannot hold a object"),
        (str, "\ud800", "surrogates not allowed"),
        (Card, Card(expires=date.max, secret=pydantic.SecretStr("x")), "value.secret is"),
        (Any, nested(200), "nests more than 200 deep"),
        (Any, nested(5_000), "nests more than 200 deep"),
        (str, "x" * 15 * 2**20, "over the limit of 15,728,640"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_value_that_would_change_is_refused(annotation, value, told):
    with pytest.raises(TypeError, match=told):
        taking(annotation).encode({"value": value})


@given(
    st.recursive(
        st.none() | st.floats() | st.text() | st.integers() | st.binary() | st.dates(),
        lambda inner: st.lists(inner) | st.dictionaries(st.text() | st.integers(), inner),
        max_leaves=6,
    )
)
def test_no_value_changes_silently(value):
    codec = Codec("anything", Any)
    try:
        body = codec.encode(value)
    except TypeError:
        return
    assert codec.decode(body) == value


def test_a_wrong_call_is_refused_and_sends_nothing(app):
    @app.task
    def charge(order_id: int, cents: int): ...

    with pytest.raises(
        TypeError, match=r"missing a required argument: 'cents'. It takes \(order_id"
    ):
        charge.enqueue(1)
    with pytest.raises(TypeError, match="Did you mean 'cents'"):
        charge.enqueue(1, cent=2)
    with pytest.raises(TypeError, match="too many positional"):
        charge.enqueue(1, 2, 3)
    with pytest.raises(TypeError, match="multiple values"):
        charge.enqueue(1, 2, order_id=3)
    assert ready(app) == {}


def test_a_wrong_call_is_a_mypy_error(tmp_path):
    (tmp_path / "shop.py").write_text("""\
from postroad import App
app = App("shop")
@app.task
def bare(n: int) -> None: ...
@app.task("card.charge", attempts=3)
async def named(n: int) -> None: ...
bare.enqueue(1).id.upper()
bare.enqueue("1")
named.using(delay=1).enqueue(m=1)
app.task(atempts=3)
bare.schedule("a", every=5).save(1)
bare.schedule("a", every=5).save("1")
""")
    command = [sys.executable, "-m", "mypy", "--strict", "shop.py"]
    output = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    assert {line.split(":")[1] for line in output.splitlines() if ": error:" in line} == {
        "8",
        "9",
        "10",
        "12",
    }


def test_either_side_can_deploy_first():
    def newer(n: int, added: date = date.max, *, self: "Colour" = Colour.RED): ...

    codec = ArgumentsCodec("shop.task", newer)
    assert codec.encode(codec.bind((1,), {})) == b'{"n":1}'
    assert codec.decode(b'{"n": 1, "dropped": 2, "self": "red"}') == {"n": 1, "self": Colour.RED}


def test_keyword_arguments_may_be_open_ended():
    def task(n: int, **days: date): ...

    codec = ArgumentsCodec("shop.task", task)
    arguments = codec.bind((1,), {"start": date.min})
    assert codec.decode(codec.encode(arguments)) == {"n": 1, "start": date.min}


def test_an_annotation_that_cannot_be_resolved_is_named():
    with pytest.raises(ValueError, match="name 'Missing' is not defined"):
        taking("Missing").check()


def test_a_key_does_not_depend_on_how_a_number_was_written():
    assert to_key("n", 12) == to_key("n", 12.0) == to_key("n", "12") == "12"


@pytest.mark.parametrize("value", [[1], {"a": 1}, "\0", "x" * 256])
def test_only_an_id_can_be_a_key(value):
    with pytest.raises(TypeError, match="cannot be a key"):
        to_key("order_id", value)


@event("a.struct", key="order_id")
class AsStruct(msgspec.Struct, rename="camel"):
    order_id: UUID


@event("a.attrs", key="order_id")
@attrs.define
class AsAttrs:
    order_id: UUID


@event("a.model", key="order_id")
class AsModel(pydantic.BaseModel, populate_by_name=True):
    order_id: UUID = pydantic.Field(alias="orderId")


@pytest.mark.parametrize("cls", [AsStruct, AsAttrs, AsModel])
def test_events_may_be_of_any_kind_of_class(app, cls):
    seen = []
    app.on(cls)(lambda event: seen.append((event, current().key, current().body)))
    sent = cls(order_id=UUID(int=7))
    app.publish(sent)
    work_until(app, lambda: seen)
    ((arrived, key, body),) = seen
    assert (arrived, key) == (sent, str(sent.order_id))
    assert msgspec.json.decode(body)[cls.__postroad_event__.spec.key] == key
