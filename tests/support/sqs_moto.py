"""Serves moto's SQS, SNS and S3 on a listening socket that it inherits, until its stdin closes.

moto's own server lets requests race, and its long polls spin and go by a stale view of FIFO groups.
This one serves one request at a time, and does the waiting for long polls itself.
POST /mode/<mode> sets it to "up", "down" or "refusing".
"""

import io
import json
import os
import re
import select
import socket
import sys
import threading
import time
from collections import defaultdict
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

from moto.core import DEFAULT_ACCOUNT_ID
from moto.moto_server.werkzeug_app import create_backend_app
from moto.sqs import models
from werkzeug.test import run_wsgi_app

from tests.support import sqs_moto_patches as patches
from tests.support.sqs_environment import REGION

_WRITES = re.compile(rb"SendMessage|Action=Publish")
_TICK = 0.1

moto_lock = threading.Lock()
changes = defaultdict(lambda: threading.Condition(moto_lock))
"""What the long polls of each queue wait on."""
apps = {}
state = {"mode": "up"}


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    wbufsize = -1

    def serve(self):
        length = int(self.headers.get("Content-Length", 0))
        if len(body := self.rfile.read(length)) < length:
            raise ConnectionAbortedError
        with moto_lock:
            answer = self._control() if self.path.startswith("/mode/") else self._emulate(body)
        if answer is None:
            self.close_connection = True
            return
        status, headers, content = answer
        self.send_response_only(status)
        for name, value in ({"Content-Length": len(content)} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = serve

    def handle_expect_100(self):
        super().handle_expect_100()
        self.wfile.flush()
        return True

    def _control(self):
        state["mode"] = self.path.removeprefix("/mode/")
        _wake_polls()
        return 200, {}, b""

    def _emulate(self, body):
        operation = self.headers.get("X-Amz-Target", "").rpartition(".")[2]
        if operation == "ReceiveMessage":
            body = self._wait_for_message(json.loads(body))
        if body is None or state["mode"] == "down":
            return None
        if state["mode"] == "refusing" and _WRITES.search(operation.encode() or body[:40]):
            return 503, {}, b""
        answer = patches.answer_directly(operation, body) or self._ask_moto(body)
        if not operation.startswith(("Get", "List", "Receive")):
            _wake_polls()
        return answer

    def _wait_for_message(self, request):
        deadline = time.monotonic() + request.get("WaitTimeSeconds", 0)
        name = request["QueueUrl"].rpartition("/")[2]
        while time.monotonic() < deadline and _must_wait(name):
            changes[name].wait(_TICK)
            if select.select([self.connection], [], [], 0)[0]:  # The client has hung up.
                return None
        return json.dumps(request | {"WaitTimeSeconds": 0}).encode()

    def _ask_moto(self, body):
        service = re.search(r"/(\w+)/aws4_request", self.headers["Authorization"])[1]
        if service not in apps:
            apps[service] = create_backend_app(service)
        path, _, query = self.path.partition("?")
        environ = {f"HTTP_{k.upper().replace('-', '_')}": v for k, v in self.headers.items()}
        environ |= {
            "REQUEST_METHOD": self.command,
            "PATH_INFO": unquote(path, "latin-1"),
            "RAW_URI": self.path,
            "QUERY_STRING": query,
            "CONTENT_TYPE": self.headers.get("Content-Type", ""),
            "CONTENT_LENGTH": str(len(body)),
            "wsgi.input": io.BytesIO(body),
            "wsgi.errors": sys.stderr,
            "wsgi.url_scheme": "http",
        }
        content, status, headers = run_wsgi_app(apps[service], environ, buffered=True)
        return int(status[:3]), {k.title(): v for k, v in headers}, b"".join(content)


class Server(ThreadingHTTPServer):
    def handle_error(self, request, address):
        if not isinstance(sys.exception(), ConnectionError):  # Tests kill their clients.
            super().handle_error(request, address)


def _wake_polls():
    for name in [name for name in changes if not _must_wait(name)]:
        changes.pop(name).notify_all()


def _must_wait(name):
    queue = _queues().get(name)
    if queue is None or state["mode"] == "down":
        return False
    held = {m.group_id for m in queue.pending_messages if not m.visible} if queue.fifo_queue else ()
    return not any(m.group_id not in held for m in patches.ready(queue))


@cache
def _queues():
    return models.sqs_backends[DEFAULT_ACCOUNT_ID][REGION].queues


if __name__ == "__main__":
    patches.reduce_cpu_use()
    patches.expire_fifo_receipts()
    server = Server(None, Handler, bind_and_activate=False)
    server.socket = socket.socket(fileno=int(sys.argv[1]))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    sys.stdin.read()
    os._exit(0)
