"""A Postroad service that exchanges events with mailer.js. Run it to place an order."""

import sys
from dataclasses import dataclass

from postroad import App, current, event

app = App("shop")


@event("order.created", key="order_id", tid="tid")
@dataclass
class OrderCreated:
    order_id: int
    tid: str = ""


@event("receipt.sent", tid="tid")
@dataclass
class ReceiptSent:
    order_id: int
    by: str
    tid: str = ""


@app.on(ReceiptSent)
def note_receipt(receipt: ReceiptSent) -> None:
    print(f"{receipt.by} sent the receipt for order {receipt.order_id} in flow {current().tid}")


if __name__ == "__main__":
    print(app.publish(OrderCreated(int(sys.argv[1]))).tid)
