"""Types of payloads, and a shortcut for sending a value through the codec."""

import enum
from dataclasses import dataclass, field
from datetime import date
from typing import Annotated, Generic, Literal, NamedTuple, NewType, NotRequired, TypedDict, TypeVar
from uuid import UUID, uuid4

import attrs
import msgspec
import pydantic

from postroad.core.codec import ArgumentsCodec

T = TypeVar("T")
UserId = NewType("UserId", int)


def taking(annotation):
    """The codec of a task with one parameter, `value`."""

    def task(value): ...

    task.__annotations__["value"] = annotation
    return ArgumentsCodec("shop.task", task)


def deliver(annotation, value):
    """The value that a worker would get."""
    codec, headers = taking(annotation), {}
    return codec.decode(codec.encode({"value": value}, headers=headers), headers)["value"]


class Colour(enum.Enum):
    RED = "red"


class Size(enum.Enum):
    SMALL = (1, 2)
    UNKNOWN = 0.5


class Sku(str):
    pass


class Cents(int):
    pass


@dataclass(frozen=True)
class Post:
    address: str


@dataclass(frozen=True)
class Pickup:
    store: int


@dataclass
class Express:
    address: str
    hours: int = 24


@dataclass
class Order:
    delivery: Post | Pickup
    notes: list[str] = field(default_factory=list)


@dataclass
class Box(Generic[T]):
    content: T


@dataclass
class Sum:
    terms: "list[Sum | Product | int]"
    kind: Literal["sum"] = "sum"


@dataclass
class Product:
    terms: "list[Sum | Product | int]"
    kind: Literal["product"] = "product"


class OrderDict(TypedDict):
    delivery: Post | Pickup
    due: NotRequired[date]


class OrderTuple(NamedTuple):
    delivery: Post | Pickup
    count: int = 1


class OrderStruct(msgspec.Struct, rename="camel", tag=True):
    delivered_by: Post | Pickup


@attrs.define
class OrderAttrs:
    reference: UUID | str
    count: int = 1


class ByPost(pydantic.BaseModel):
    kind: Literal["post"] = "post"
    note: str = ""


class ByPickup(pydantic.BaseModel):
    kind: Literal["pickup"] = "pickup"
    note: str = ""


Shipping = Annotated[ByPost | ByPickup, pydantic.Field(discriminator="kind")]


class Change(pydantic.BaseModel):
    id: UUID = pydantic.Field(default_factory=uuid4)
    name: str | None = None
    phone: str | None = None
    notify: bool = True


class Aliased(pydantic.BaseModel, extra="forbid"):
    both: int = pydantic.Field(alias="Both")
    written: int = pydantic.Field(serialization_alias="Written")
    read: int = pydantic.Field(validation_alias="Read")
    choice: int = pydantic.Field(validation_alias=pydantic.AliasChoices("a", "b"))
    deep: int = pydantic.Field(validation_alias=pydantic.AliasPath("path", 1))


ALIASED = Aliased(Both=1, written=2, Read=3, b=4, path=[0, 5])


class Page(pydantic.BaseModel, Generic[T]):
    items: list[T]


class Open(pydantic.BaseModel, extra="allow"):
    pass
