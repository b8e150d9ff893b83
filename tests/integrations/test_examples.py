"""The projects in examples/django and examples/fastapi, run as their READMEs say."""

import json
import os
import shutil
import signal
import sys
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx2
import pytest

from tests.support.ports import free_port
from tests.support.processes import ROOT, is_alive, run_cli
from tests.support.waiting import TIMEOUT, until

ENV = {
    "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    "PYTHONUNBUFFERED": "1",
}


@pytest.fixture
def in_example(spawn, tmp_path):
    """Starts a command in a copy of an example, without what the developer's own runs left."""

    def start(name, command, **env):
        if not (folder := tmp_path / name).exists():
            shutil.copytree(
                ROOT / "examples" / name, folder, ignore=shutil.ignore_patterns("*.db*")
            )
        return spawn(*command.split(), cwd=folder, env=ENV | env)

    return start


@pytest.fixture
def address():
    return f"127.0.0.1:{free_port()}"


@pytest.fixture
def web(address):
    with httpx2.Client(base_url=f"http://{address}", timeout=TIMEOUT, trust_env=False) as client:
        yield client


def wait_until_serving(web, server):
    def answers():
        assert server.is_running(), server.log
        with suppress(httpx2.ConnectError):
            return web.get("/")

    until(answers)


def test_the_pipelines_own_tests(in_example, postgres_url):
    tests = in_example("django", "python manage.py test", DATABASE_URL=postgres_url)
    assert tests.wait() == 0
    assert "Ran 8 tests" in tests.log


@pytest.mark.long
def test_the_pipeline_shows_progress_cancels_and_reports(in_example, postgres_url, address, web):
    def operate(command):
        done = run_cli(command, "pipeline.page.summarize", "--broker", postgres_url)
        assert done.returncode == 0, done.stderr

    def post(path, **form):
        answer = web.post(path, headers={"X-CSRFToken": web.cookies["csrftoken"]}, **form)
        assert answer.status_code == 302, answer.text

    def shows(text, path="/acme/"):
        return text in web.get(path).text

    # This declares the queues, so that the pause holds from the next worker's start.
    burst = in_example(
        "django", "python manage.py postroad worker --burst", DATABASE_URL=postgres_url
    )
    assert burst.wait() == 0
    operate("pause")
    site = in_example("django", f"./run.sh {address} --noreload", DATABASE_URL=postgres_url)
    wait_until_serving(web, site)
    assert shows("No documents")

    post("/acme/upload", files={"file": ("pets.txt", "Cats purr " * 300 + "Dogs bark.")})
    post("/acme/upload", files={"file": ("birds.txt", "Owls hoot.")})
    until(lambda: shows("0 of 2 steps") and shows("0 of 1 steps"))
    post("/acme/cancel/2")
    until(lambda: shows("Cancelled"))
    operate("resume")
    until(lambda: shows("pets.txt", "/acme/?q=cats+dogs"))
    assert not shows("Owls hoot")

    post("/acme/schedule", data={"report_cron": "* * * * * *", "timezone": "Europe/Paris"})
    until(lambda: "Summaries so far: 1" in site.log)
    assert "To: acme@example.com" in site.log
    site.send_to_group(signal.SIGINT)
    site.wait()
    assert not any(map(is_alive, site.consumers))


def test_the_webhook_services_own_tests(in_example):
    tests = in_example("fastapi", "python -m pytest -p no:django")
    assert tests.wait() == 0
    assert "8 passed" in tests.log


class Receiver(BaseHTTPRequestHandler):
    """Asks for every request to `/busy` to come again later, until the server `is_ready`."""

    def do_POST(self):
        payload = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        is_refused = self.path == "/busy" and not self.server.is_ready
        if not is_refused:
            self.server.accepted[self.path].append(payload["n"])
        self.send_response(429 if is_refused else 200)
        self.send_header("Retry-After", "1")
        self.end_headers()


@pytest.fixture
def receiver():
    with ThreadingHTTPServer(("127.0.0.1", 0), Receiver) as server:
        server.is_ready, server.accepted = False, {"/busy": [], "/idle": []}
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


def test_webhooks_wait_in_order_through_a_restart(in_example, address, web, receiver):
    def start():
        command = f"uvicorn webhooks.api:asgi --port {web.base_url.port}"
        server = in_example("fastapi", command, no_proxy="127.0.0.1")
        wait_until_serving(web, server)
        return server

    def logged(outcome):
        log = web.get("/customers/acme/log").json()
        return {
            (each["endpoint_id"], each["event_id"]) for each in log if each["outcome"] == outcome
        }

    server = start()
    ours = f"http://127.0.0.1:{receiver.server_port}"
    for url in (f"{ours}/busy", f"{ours}/idle", f"http://{address}/receiver"):
        web.post("/customers/acme/endpoints", json={"url": url}).raise_for_status()
    for n in range(3):
        web.post("/customers/acme/events", json={"n": n}).raise_for_status()
    until(lambda: len(logged("HTTP 200")) == 6 and (1, 1) in logged("HTTP 429"))
    assert not {(1, 2), (1, 3)} & logged("HTTP 429")  # They wait behind the first.

    server.stop()
    receiver.is_ready = True
    start()
    until(lambda: len(logged("HTTP 200")) == 9)
    for accepted in receiver.accepted.values():
        assert (sorted(accepted), set(accepted)) == (accepted, {0, 1, 2})
