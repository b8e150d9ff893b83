import json
import shutil
import sqlite3
import sys
from contextlib import closing

from tests.support.processes import ROOT, run_cli


def test_the_example_under_uvicorn(tmp_path, spawn, client_of):
    folder = shutil.copytree(ROOT / "examples/fastapi", tmp_path / "shop")
    env = {"DATABASE_URL": "sqlite:///shop.db", "POSTROAD_BROKER": "sqlite:///broker.db"}
    uvicorn = sys.executable, "-m", "uvicorn", "shop:asgi", "--host=127.0.0.1", "--port=0"
    client = client_of(spawn(*uvicorn, cwd=folder, env=env))

    for cents, tid, status in ((0, "refused", 422), (1999, "req-7", 200)):
        answer = client.post(f"/orders?cents={cents}", X_Request_ID=tid)
        assert (answer.status, answer.headers["X-Request-ID"]) == (status, tid)
    with closing(sqlite3.connect(folder / "shop.db")) as db:
        ((entry,),) = db.execute("SELECT content FROM postroad_outbox")
    assert json.loads(entry)["envelope"]["tid"] == "req-7"

    worker = run_cli("worker", "shop:app", "--burst", cwd=folder, env=env)
    assert worker.returncode == 0, worker.stderr
    paid = {"cents": 1999, "paid": 1999, "paid_in_flow": "req-7"}
    assert json.loads(client.get(f"/orders/{answer.text}").text) == paid


def test_the_manual_quotes_the_examples(blocks):
    sources = "".join(path.read_text() for path in (ROOT / "examples").rglob("*.py"))
    *quoted, tasks_setting = blocks("docs/frameworks.md")
    assert [block for block in quoted if block not in sources] == []
    assert tasks_setting.startswith("TASKS")  # Which test_django.py runs.
