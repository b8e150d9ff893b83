"""An order checkout in five services. Each would live in a project of its own.

The names start with "demo" so that they cannot clash with yours on a shared broker.
"""

from dataclasses import dataclass

from postroad import App, Breaker, event
from postroad.demo import fakes

# The default lease of 30 s would outlast the demo, which kills a worker and waits for its messages.
LEASE = "3s"


# The events are all that the services share. These two have the same topic, so a subscriber gets
# both kinds for one order in the sequence in which they were published.


@event("demo.order.created", key="order_id", topic="demo.order", retention="1h")
@dataclass
class OrderCreated:
    order_id: int
    amount: int
    address: str
    is_express: bool = False


@event("demo.order.moved", key="order_id", topic="demo.order", retention="1h")
@dataclass
class AddressChanged:
    order_id: int
    address: str


# The storefront saves orders and publishes them. It does not know who listens.

storefront = App("demo-storefront")


def place_order(order: OrderCreated) -> None:
    """The row and the event commit together, or neither does."""
    with fakes.database() as db, storefront.transaction(db):
        db.execute("INSERT INTO orders VALUES (?, ?)", (order.order_id, order.amount))
        storefront.publish(order)
        fakes.check_stock(order.order_id)


def change_address(change: AddressChanged) -> None:
    with fakes.database() as db, storefront.transaction(db):
        storefront.publish(change)


# The warehouse must see an order's addresses in order, so its task has a key too.

warehouse = App("demo-warehouse")


@warehouse.on(OrderCreated, AddressChanged, group="orders", lease=LEASE)
async def follow_order(order: OrderCreated | AddressChanged) -> None:
    await label_parcel.aenqueue(order.order_id, order.address)


@warehouse.task("parcel.label", key="order_id", lease=LEASE)
def label_parcel(order_id: int, address: str) -> None:
    fakes.print_label(order_id, address)


# Billing writes one charge per order, even if the event is repeated or the worker is killed.

billing = App("demo-billing")


@billing.on(OrderCreated, group="orders", lease=LEASE)
async def start_charging(order: OrderCreated) -> None:
    if order.is_express:
        checkout = express_checkout.using(id=f"order-{order.order_id}")
        await checkout.aenqueue(order.order_id, order.amount)
    else:
        await charge_card.aenqueue(order.order_id, order.amount)


@billing.task("card.charge", once="order_id", lease=LEASE)
def charge_card(order_id: int, amount: int) -> None:
    # A transaction cannot undo a call to an outside API, so the API gets an idempotency key.
    fakes.call_card_network(amount, idempotency_key=f"order-{order_id}")
    with fakes.database() as db, billing.transaction(db):
        db.execute("INSERT INTO charges VALUES (?, ?)", (order_id, amount))


# An express order also needs a courier. If there is none, the charge must be undone. A workflow
# holds no thread while it waits, and after a crash it goes on from its last step.


@billing.workflow("express.checkout", once="order_id", lease=LEASE)
def express_checkout(order_id: int, amount: int) -> str:
    charge_card.enqueue(order_id, amount).result()
    if book_courier.enqueue(order_id).result():
        return "booked"
    refund_card.enqueue(order_id, amount).result()
    return "refunded"


@billing.task("courier.book", lease=LEASE)
def book_courier(order_id: int) -> bool:
    return fakes.call_courier(order_id)


@billing.task("card.refund", once="order_id", lease=LEASE)
def refund_card(order_id: int, amount: int) -> None:
    fakes.call_card_network(-amount, idempotency_key=f"refund-{order_id}")
    with fakes.database() as db, billing.transaction(db):
        db.execute("INSERT INTO refunds VALUES (?, ?)", (order_id, amount))


# Email depends on a server that has a rate limit and is sometimes down. `once` skips duplicate
# messages. There is no transaction here, so a worker that is killed after sending a mail, and
# before recording that, causes a second mail.

email = App("demo-email")


@email.on(OrderCreated, group="orders", ordered=False, lease=LEASE)
async def start_confirming(order: OrderCreated) -> None:
    await send_confirmation.aenqueue(order.order_id)


@email.task(
    "confirmation.send",
    once="order_id",
    rate="150/s",
    breaker=Breaker(failures=5, cooldown=1),
    max_backoff="2s",
    lease=LEASE,
)
async def send_confirmation(order_id: int) -> None:
    await fakes.send_mail(order_id)


# Analytics does not need its events in order.

analytics = App("demo-analytics")


@analytics.on(OrderCreated, group="orders", ordered=False, lease=LEASE)
async def start_counting(order: OrderCreated) -> None:
    await count_sale.aenqueue(order.order_id, order.amount)


@analytics.task("sale.count", once="order_id", lease=LEASE)
async def count_sale(order_id: int, amount: int) -> None:
    fakes.count(order_id, amount)
