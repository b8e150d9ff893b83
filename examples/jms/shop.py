"""A Postroad service that works with Warehouse.java. Run it to place one order and cancel one."""

from dataclasses import dataclass

from postroad import App, current, event, use_tid

app = App("shop")


@event("order.created", key="order_id", topic="order")
@dataclass
class OrderCreated:
    order_id: int


@event("order.cancelled", key="order_id", topic="order")
@dataclass
class OrderCancelled:
    order_id: int


@event("order.shipped", key="order_id", topic="order")
@dataclass
class OrderShipped:
    order_id: int


@app.task("card.charge", once=True)
def charge(order_id: int) -> None:
    report(f"charged order {order_id}")


@app.on(OrderShipped, once=True)
def tell_customer(order: OrderShipped) -> None:
    report(f"announced order {order.order_id}")


def report(what: str) -> None:
    message = current()
    print(f"{what} as {message.id} in flow {message.tid} after {message.parent_id}")


if __name__ == "__main__":
    for order in (OrderCreated(7), OrderCancelled(6)):
        with use_tid(f"order-{order.order_id}"):
            print(app.publish(order).id)
