import json
import shutil
import sqlite3
import sys
from contextlib import closing
from pathlib import Path
from textwrap import indent

from tests.support.processes import ROOT, run_cli

HERE = Path(__file__).parent


def test_a_request_and_its_event_commit_together_under_uvicorn(tmp_path, spawn, client_of):
    shutil.copy(HERE / "fastapi_shop.py", tmp_path / "shop.py")
    env = {"DATABASE_URL": "sqlite:///shop.db", "POSTROAD_BROKER": "sqlite:///broker.db"}
    uvicorn = sys.executable, "-m", "uvicorn", "shop:asgi", "--host=127.0.0.1", "--port=0"
    client = client_of(spawn(*uvicorn, cwd=tmp_path, env=env))

    for cents, tid, status in ((0, "refused", 422), (1999, "req-7", 200)):
        answer = client.post(f"/orders?cents={cents}", X_Request_ID=tid)
        assert (answer.status, answer.headers["X-Request-ID"]) == (status, tid)
    with closing(sqlite3.connect(tmp_path / "shop.db")) as db:
        ((entry,),) = db.execute("SELECT content FROM postroad_outbox")
    assert json.loads(entry)["envelope"]["tid"] == "req-7"

    worker = run_cli("worker", "shop:app", "--burst", cwd=tmp_path, env=env)
    assert worker.returncode == 0, worker.stderr
    paid = {"cents": 1999, "paid": 1999, "paid_in_flow": "req-7"}
    assert json.loads(client.get(f"/orders/{answer.text}").text) == paid


def test_the_manual_quotes_the_examples(blocks):
    paths = [*(ROOT / "examples").rglob("*.py"), HERE / "django_shop/orders/tasks.py"]
    sources = "".join(path.read_text() for path in paths)
    *quoted, tasks_setting = blocks("docs/frameworks.md")
    assert [
        block for block in quoted if not any(indent(block, i) in sources for i in ("", "    "))
    ] == []
    assert tasks_setting.startswith("TASKS")  # Which test_django.py runs.
