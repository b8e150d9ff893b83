"""Orders over HTTP, whose events commit with their rows."""

import os
from contextlib import asynccontextmanager
from dataclasses import dataclass

from fastapi import FastAPI, HTTPException
from sqlalchemy import create_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column, sessionmaker

from postroad import App, current, event
from postroad.integrations.asgi import TIDMiddleware

DATABASE_URL = os.environ.get("DATABASE_URL", "sqlite:///shop.db")

engine = create_engine(DATABASE_URL)
Session = sessionmaker(engine)
app = App("shop", broker=os.environ.get("POSTROAD_BROKER", DATABASE_URL), store=DATABASE_URL)


class Base(DeclarativeBase):
    pass


class Order(Base):
    __tablename__ = "orders"

    id: Mapped[int] = mapped_column(primary_key=True)
    cents: Mapped[int]
    paid: Mapped[int] = mapped_column(default=0)
    paid_in_flow: Mapped[str | None]


@event("order.created", key="order_id")
@dataclass
class OrderCreated:
    order_id: int
    cents: int


@app.on(OrderCreated, once=True)
def charge(created: OrderCreated) -> None:
    with Session.begin() as db, app.transaction(db):  # The payment and its dedup record.
        order = db.get_one(Order, created.order_id)
        order.paid += created.cents
        order.paid_in_flow = current().tid


@asynccontextmanager
async def lifespan(_: FastAPI):
    Base.metadata.create_all(engine)
    yield


api = FastAPI(lifespan=lifespan)
asgi = TIDMiddleware(api)


@api.post("/orders")
def create_order(cents: int) -> int:
    with Session.begin() as db, app.transaction(db):
        db.add(order := Order(cents=cents))
        db.flush()
        app.publish(OrderCreated(order.id, cents))
        if cents <= 0:  # Takes back the row and the event alike.
            raise HTTPException(422, "An order must cost something.")
        return order.id


@api.get("/orders/{order_id}")
def show_order(order_id: int) -> dict[str, int | str | None]:
    with Session() as db:
        if order := db.get(Order, order_id):
            return {"cents": order.cents, "paid": order.paid, "paid_in_flow": order.paid_in_flow}
    raise HTTPException(404, "There is no such order.")
