"""Changes to moto's SQS, in the process that serves it."""

import json
import os
import time
from base64 import b64encode
from copy import copy
from functools import cache

from botocore import xform_name
from moto.core import DEFAULT_ACCOUNT_ID
from moto.core.exceptions import ServiceException
from moto.sqs import models
from moto.sqs.exceptions import ReceiptHandleIsInvalid
from moto.sqs.responses import SQSResponse

from tests.support.sqs_environment import REGION

_FREQUENT = {
    "ChangeMessageVisibilityBatch",
    "DeleteMessageBatch",
    "GetQueueAttributes",
    "ReceiveMessage",
    "SendMessageBatch",
}


def ready(queue):
    now = time.time() * 1_000
    return (m for m in queue._messages if m.visible_at < now and m.delayed_until <= now)


def expire_fifo_receipts():
    """A FIFO queue of SQS refuses a receipt once its visibility has run out. moto takes any."""
    for name in ("change_message_visibility", "delete_message"):
        setattr(models.SQSBackend, name, _with_live_receipt(getattr(models.SQSBackend, name)))


def reduce_cpu_use():
    """Replace moto's slowest functions with faster ones that give the same answers."""
    queue = models.Queue
    queue.messages = property(ready)
    queue.approximate_number_of_messages = property(lambda q: _Count(ready(q)))
    queue.approximate_number_of_messages_delayed = property(
        lambda q: _Count(m for m in q._messages if m.delayed)
    )
    queue.approximate_number_of_messages_not_visible = property(
        lambda q: _Count(m for m in q._messages if not m.visible)
    )
    queue.delete_message = _delete_message
    models.Message.had_receipt_handle = lambda m, handle: (
        handle == m.receipt_handle or handle in m._old_receipt_handles
    )
    models.camelcase_to_underscores = cache(models.camelcase_to_underscores)
    models.deepcopy = copy
    models.unix_time_millis = lambda: time.time() * 1_000
    models.generate_receipt_handle = lambda: os.urandom(92).hex()


def answer_directly(operation, body):
    """Answer a frequent request without moto's web framework. None leaves it to the framework."""
    if operation not in _FREQUENT:
        return None
    handler = SQSResponse()
    handler.current_account, handler.region = DEFAULT_ACCOUNT_ID, REGION
    handler._get_param = json.loads(body).get
    try:
        result = getattr(handler, xform_name(operation))().result
    except ServiceException:
        return None
    text = json.dumps(result, default=lambda binary: b64encode(binary).decode())
    return 200, {"Content-Type": "application/x-amz-json-1.0"}, text.encode()


def _with_live_receipt(operation):
    def strict(backend, queue_name, receipt_handle, *args, **options):
        queue = backend.get_queue(queue_name)
        live = (m.receipt_handle for m in queue.pending_messages if not m.visible)
        if queue.fifo_queue and receipt_handle not in live:
            raise ReceiptHandleIsInvalid
        return operation(backend, queue_name, receipt_handle, *args, **options)

    return strict


def _delete_message(queue, handle):
    if handle not in queue.deleted_messages:
        message = next((m for m in queue._messages if m.had_receipt_handle(handle)), None)
        if message is None:
            raise ReceiptHandleIsInvalid
        queue._messages.remove(message)
        queue.pending_messages.discard(message)
        queue.deleted_messages.update(message.all_receipt_handles)


class _Count:
    """Counted only if it is shown: moto works out all of a queue's attributes for each message."""

    def __init__(self, messages):
        self._messages = messages

    def __str__(self):
        return str(sum(1 for _ in self._messages))
