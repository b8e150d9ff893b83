"""Sending from programs that gevent has monkey-patched."""

import re
import sqlite3
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from tests.support import ledger
from tests.support.processes import POSTROAD, ROOT, run_cli

MODULE = "tests.integrations.gevent_app"


@pytest.fixture
def env(rig, backend, tmp_path):
    is_database = backend in ("sqlite", "postgres")
    store = rig.url if is_database else f"sqlite:///{tmp_path}/store.db"
    ledger.create(store)
    # A host name, unlike an address, makes each client use its resolver's threads.
    broker = rig.url if backend in ("sqs", "kafka") else rig.url.replace("127.0.0.1", "localhost")
    return {"POSTROAD_BROKER": broker, "POSTROAD_STORE": broker if is_database else store}


def handled(env):
    """Runs a worker without gevent until the queues are empty. Returns what it handled."""
    done = run_cli("worker", f"{MODULE}:app", "--burst", env=env | {"PATCH": ""})
    assert done.returncode == 0, done.stderr
    return sorted(map(int, re.findall(r"<(\d)>", done.stdout)))


@pytest.mark.parametrize("patch", ["first", "last"])
def test_a_patched_script_sends_and_exits_cleanly(env, spawn, patch):
    command = sys.executable, "-W", "ignore", "-m", MODULE, "send_from_many_greenlets"
    script = spawn(*command, cwd=ROOT, env=env | {"PATCH": patch})
    assert (script.wait(), script.log) == (0, "")
    assert handled(env) == sorted([1, 2, 3, 4, 5] * 10 + [6, 7, 8, 8])


@pytest.mark.parametrize("preload", [False, True])
def test_gunicorns_gevent_workers_send(env, spawn, client_of, backend, preload):
    if preload and backend == "sqs":  # botocore fails if gevent patches `ssl` after its import.
        env["PATCH"] = "first"
    options = ["-k", "gevent", "-b", "127.0.0.1:0", "--no-control-socket", *["--preload"] * preload]
    options.append("--timeout=0")  # A worker that imports the app and sends may be slow to boot.
    command = sys.executable, "-m", "gunicorn", *options, f"{MODULE}:wsgi"
    server = spawn(*command, cwd=ROOT, env=env | {"SEND_ON_IMPORT": "1"})
    client = client_of(server)
    with ThreadPoolExecutor(4) as pool:
        assert {reply.status for reply in pool.map(client.get, ["/send"] * 4)} == {200}
    assert server.stop() == 0
    assert not re.search("Traceback|ERROR|SIGKILL", server.log)
    assert handled(env) == sorted([0] + [1, 2, 3, 4, 5] * 4)


def test_other_greenlets_run_while_the_broker_does_not_answer(rig, backend, env, spawn):
    env |= {"PATCH": "first", "SEND_TIMEOUT": "2"}
    command = sys.executable, "-m", MODULE, "count_turns_during_a_failing_send"
    if backend == "sqlite":
        with closing(sqlite3.connect(rig.url.removeprefix("sqlite:///"))) as db:
            db.execute("BEGIN IMMEDIATE")
            script = spawn(*command, cwd=ROOT, env=env)
            assert script.wait() == 0
    else:
        with rig.crashed():
            script = spawn(*command, cwd=ROOT, env=env)
            assert script.wait() == 0
    assert "timed out" in script.log
    assert "Traceback" not in script.log
    assert int(re.search(r"turns: (\d+)", script.log)[1]) > 20


@pytest.mark.on("sqlite")
@pytest.mark.parametrize("patch", ["first", "last"])
def test_a_worker_refuses_an_app_that_patches(env, spawn, patch):
    env |= {"PATCH": patch, "SEND_ON_IMPORT": "1"}
    worker = spawn(*POSTROAD, "worker", f"{MODULE}:app", cwd=ROOT, env=env)
    assert worker.wait() != 0
    assert "Call patch_all() only in the web server's entry point" in worker.log
    assert "Traceback" not in worker.log


@pytest.mark.on("sqlite")
def test_other_programs_do_not_import_gevent(env, spawn):
    code = f"import sys, {MODULE} as m; m.send_in_every_way(); print('gevent' in sys.modules)"
    script = spawn(sys.executable, "-c", code, cwd=ROOT, env=env)
    assert (script.wait(), script.log) == (0, "False\n")


@pytest.mark.on("sqlite")
def test_a_worker_refuses_a_command_line_that_patches(env, spawn):
    code = "import gevent.monkey as m; m.patch_all(); from postroad.cli import main; main()"
    command = sys.executable, "-c", code, "worker", f"{MODULE}:app", "--burst"
    worker = spawn(*command, cwd=ROOT, env=env)
    assert worker.wait() != 0
    assert "a worker needs real threads" in worker.log
    assert "Traceback" not in worker.log
