"""The second release was the first to store results, workflows, schedules and sub-queues."""

import json
import sys

import pytest

from tests.support.processes import POSTROAD, ROOT
from tests.support.releases import unpack_release
from tests.support.waiting import TIMEOUT, until

RELEASE = "af07987"
MODULE = "tests.upgrades.orders"


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    return unpack_release(RELEASE, tmp_path_factory.mktemp("release"))


@pytest.mark.on("sqlite", "postgres", "rabbitmq", "redis")
@pytest.mark.parametrize("direction", ["upgrade", "rollback"])
def test_one_version_finishes_the_work_that_the_other_left(site, release, direction):
    def spawn(source, *command):
        env = {"POSTROAD_BROKER": site.rig.url, "POSTROAD_STORE": site.store or ""}
        env |= {"PYTHONPATH": source, "FOLDER": str(site.folder), "TIMEOUT": str(TIMEOUT)}
        return site.spawn(command, env)

    def call(source, function):
        script = spawn(source, sys.executable, "-m", MODULE, function)
        assert script.wait() == 0, script.log
        return script.log

    def start_worker(source):
        return spawn(source, *POSTROAD, "worker", f"{MODULE}:app")

    site.use_store()
    old, new = str(release), str(ROOT / "src")
    outgoing, incoming = (old, new) if direction == "upgrade" else (new, old)
    worker = start_worker(outgoing)
    call(outgoing, "start")
    until((site.folder / "charged").exists)
    assert worker.stop() == 0
    call(outgoing, "leave_waiting")

    start_worker(incoming)
    [results] = [line for line in call(incoming, "print_results").splitlines() if line[:1] == "{"]
    assert json.loads(results) == {
        "order": [outgoing, "sales", incoming],
        "kept": outgoing,
        "earlier": "replaced",
        "last": 3,
        "urgent": incoming,
        "limited": incoming,
    }
    until((site.folder / "report for acme").exists)
