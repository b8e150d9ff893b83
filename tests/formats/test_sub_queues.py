"""The names of sub-queues are stored in the broker, so these are never changed."""

import pytest

from postroad.backends.sub_queues.layout import route
from postroad.core.envelope import Envelope, Outgoing
from postroad.core.specs import QueueSpec
from postroad.ports.broker import Features


@pytest.mark.parametrize(
    ("headers", "name"),
    [
        (None, "shop.mail:low"),
        ({"prioritylevel": "high"}, "shop.mail:high"),
        ({"prioritylevel": "normal"}, "shop.mail"),
        ({"prioritylevel": "unknown"}, "shop.mail:low"),
        ({"prioritylevel": "normal", "tenantname": "acme"}, "shop.mail:tenants-6"),
        ({"tenantname": "größe"}, "shop.mail:low:tenants-1"),
    ],
)
def test_a_messages_headers_choose_its_sub_queue(headers, name):
    queue = QueueSpec("shop.mail", tenant="customer", priority="low")
    message = Outgoing(queue, Envelope("id", "mail", None, "tid", None, 1e9, b"{}", headers))
    assert route(message, Features(remote=True)).destination.name == name
