from django.db import connection, transaction
from django.db.models import F
from mysite.bus import app

from orders.models import Order


@app.task("order.charge", once="order_id")
def charge(order_id: int) -> None:
    with transaction.atomic(), app.transaction(connection):  # With the dedup record.
        Order.objects.filter(pk=order_id).update(paid=F("paid") + F("cents"))
