"""The app that wrote the samples."""

from dataclasses import dataclass

from postroad import App, Reject, event
from postroad.core.envelope import Envelope

CENTURY = "36500d"
SAMPLE = Envelope(
    id="01a2aec1522c037654b22e7002bafd6c",
    name="card.charge",
    key="größe 7",
    tid="flow-1",
    parent_id="01a2aec146a982f16ff6656ef59a9eb5",
    published_at=1_798_228_800.25,
    body=b'{"order_id":7}',
    headers={"traceparent": "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"},
)


@event("order.created", key="order_id", retention=CENTURY)
@dataclass
class OrderCreated:
    order_id: int
    note: str


class Shop:
    def __init__(self, url):
        self.app, self.seen = App("shop", broker=url, history=CENTURY), []

        @self.app.on(OrderCreated)
        def note(order):
            self.seen.append(order.note)

        @self.app.task("card.charge", once="order_id", once_for=CENTURY)
        def charge(order_id: int):
            self.seen.append(order_id)
            if order_id < 0:
                raise Reject("no such card")

        self.charge = charge
