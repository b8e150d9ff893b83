from django.test import TransactionTestCase

from orders.models import Order
from postroad.testing import Kit


class OrderTests(TransactionTestCase):
    def test_an_order_is_charged_once(self):
        kit = self.enterContext(Kit())
        self.client.post("/orders?cents=1999")
        kit.drain(twice=True)
        assert Order.objects.get().paid == 1999
