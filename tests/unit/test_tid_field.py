"""`@event(tid=)`, which copies the TID into the body."""

from dataclasses import dataclass, make_dataclass
from typing import Annotated, Any
from uuid import UUID

import attrs
import msgspec
import pydantic
import pytest

from postroad import App, current, event, use_tid
from postroad.testing import Kit


@event("a.dataclass", tid="flow")
@dataclass(frozen=True, slots=True)
class Plain:
    n: int
    flow: str = ""


@event("a.struct", tid="flow")
class Struct(msgspec.Struct, frozen=True, omit_defaults=True, rename="upper"):
    n: int
    flow: str | None = None


@event("a.attrs", tid="flow")
@attrs.frozen
class Attrs:
    n: int
    flow: str = ""


@event("a.model", tid="flow")
class Model(pydantic.BaseModel, frozen=True, extra="forbid"):
    n: int
    flow: str = pydantic.Field("", alias="flowId")


@pytest.fixture
def kit():
    with Kit() as kit:
        yield kit


@pytest.mark.parametrize("cls", [Plain, Struct, Attrs, Model])
def test_the_field_gets_the_tid_and_the_callers_object_does_not(kit, cls):
    app, given = App("shop"), cls(n=1)
    receipts = app.publish(given), app.publish(given)
    assert [(each.n, each.flow) for each in kit.sent(cls)] == [(1, r.tid) for r in receipts]
    assert receipts[0].tid != receipts[1].tid
    assert given == cls(n=1)


def test_the_flows_tid_replaces_what_the_field_held(kit):
    app = App("shop")

    @app.task
    def step():
        app.publish(Plain(1, flow="stale"))

    with use_tid("flow"):
        step.enqueue()
    kit.drain(app)
    assert kit.sent(Plain) == [Plain(1, "flow")]


def test_the_field_can_be_the_key(kit):
    app, keys = App("shop"), []
    keyed = event("a.keyed", key="tid", tid="tid")(make_dataclass("Keyed", [("tid", str, "")]))
    app.on(keyed)(lambda _: keys.append(current().key))
    tid = app.publish(keyed()).tid
    kit.drain(app)
    assert keys == [tid]


def test_a_tid_that_the_field_cannot_hold_is_not_sent(kit):
    short = Annotated[str, msgspec.Meta(max_length=3)]
    cls = event("a.short", tid="tid")(make_dataclass("Short", [("tid", short, "")]))
    with pytest.raises(TypeError, match=r"length <= 3.*tid"):
        App("shop").publish(cls())
    assert kit.sent(cls) == []


@pytest.mark.parametrize("annotation", [str, str | None, Any, "DefinedLater"])
def test_a_field_that_may_hold_text_is_accepted(annotation):
    cls = make_dataclass("Event", [("tid", annotation)])
    assert event("a.b", tid="tid")(cls) is cls


@pytest.mark.parametrize(
    ("field", "annotation", "told"),
    [
        ("tdi", str, "tid='tid' is not a field of Event, which has tdi"),
        ("tid", UUID, "holds UUID, but a TID is any text. Declare it as `tid: str"),
        ("tid", list[str], r"holds list\[str\]"),
    ],
)
def test_a_field_that_cannot_hold_a_tid_is_refused(field, annotation, told):
    with pytest.raises(ValueError, match=told):
        event("a.b", tid="tid")(make_dataclass("Event", [(field, annotation)]))
