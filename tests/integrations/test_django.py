"""The project `django_shop` on Django 5 and 6, with the tests of the app `django_checks`."""

import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from filelock import FileLock

from tests.support import conda
from tests.support.processes import ROOT
from tests.support.waiting import TIMEOUT, until

DJANGO_6 = "Django==6.1.4"

SEND_BEFORE_THE_FORK = """
def when_ready(server):
    from django.db import connections
    from orders.models import Order
    from orders.tasks import charge
    charge.enqueue(Order.objects.create(cents=1).pk)
    connections.close_all()
"""


class Project:
    def __init__(self, folder, python=sys.executable):
        self.folder = shutil.copytree(Path(__file__).parent / "django_shop", folder / "site")
        shutil.copytree(Path(__file__).parent / "django_checks", self.folder / "checks")
        self.python = python
        self.env = {"PYTHONPATH": str(ROOT / "src"), "DJANGO_SETTINGS_MODULE": "mysite.settings"}

    def configure(self, text):
        with (self.folder / "mysite/settings.py").open("a") as settings:
            settings.write(f"\n{text}\n")

    def manage(self, *args, code=0):
        return self.run("manage.py", *args, code=code)

    def run(self, *args, code=0):
        done = subprocess.run(
            [self.python, *args],
            cwd=self.folder,
            env=os.environ | self.env,
            capture_output=True,
            text=True,
            timeout=2 * TIMEOUT,
        )
        assert done.returncode == code, done.stdout + done.stderr
        return done

    def tests_run(self, *labels):
        return int(re.search(r"Ran (\d+) tests?", self.manage("test", *labels).stderr)[1])


@pytest.fixture(scope="session")
def python_with_django_6():
    """An environment that is built once, on a Python from conda-forge if this one is too old."""
    needs = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    pins = re.sub(r"Django==.*", DJANGO_6, (ROOT / "requirements-dev.txt").read_text())
    old = sys.version_info < (3, 12)
    base = conda.fetch("python", "3.14.*") / "python" if old else sys.executable
    version = hashlib.sha256(repr((needs, pins, old or sys.version)).encode()).hexdigest()[:12]
    venv = Path(tempfile.gettempdir()) / f"postroad-test-django-{os.getuid()}-{version}"
    python = venv / "bin/python"
    with FileLock(f"{venv}.lock"):
        if not (venv / "complete").exists():
            subprocess.run([base, "-m", "venv", "--clear", "--without-pip", venv], check=True)
            (venv / "pins.txt").write_text(pins.replace("[server]", ""))  # No extras here.
            pip = [sys.executable, "-m", "pip", "--python", python, "install", "--no-compile"]
            subprocess.run([*pip, "-qc", venv / "pins.txt", "Django", *needs], check=True)
            (venv / "complete").touch()
    return python


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


@pytest.fixture
def project_6(tmp_path, python_with_django_6, blocks):
    project = Project(tmp_path, python_with_django_6)
    project.configure(blocks("docs/frameworks.md")[-1])
    return project


def test_under_a_preforked_gunicorn(project, spawn, client_of):
    project.manage("migrate")
    (project.folder / "gunicorn.conf.py").write_text(SEND_BEFORE_THE_FORK)
    gunicorn = "-m gunicorn --preload --workers 2 --bind 127.0.0.1:0 --no-control-socket"
    options = {"cwd": project.folder, "env": project.env}
    client = client_of(spawn(sys.executable, *gunicorn.split(), "mysite.wsgi", **options))
    worker = spawn(sys.executable, "manage.py", "postroad", "worker", **options)

    amounts = [0, *range(2, 12), -1]
    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(lambda cents: client.post(f"/orders?cents={cents}"), amounts))
    assert [answer.status for answer in answers] == [400, *[200] * 10, 400]

    def orders():
        return [json.loads(client.get(f"/orders/{pk}").text) for pk in range(1, 12)]

    until(lambda: all(order["paid"] for order in orders()))
    assert worker.stop() == 0
    assert sorted(order["paid"] for order in orders()) == list(range(1, 12))
    (queue,) = json.loads(project.manage("postroad", "queues", "--json").stdout)
    assert (queue["name"], queue["ready"], queue["dead"]) == ("shop.order.charge", 0, 0)


def test_atomic_connections_and_the_kit(project):
    project.configure('INSTALLED_APPS += ["checks"]')
    assert project.tests_run("orders", "checks.integration") == 19


def test_so_on_django_6_with_its_tasks(project_6):
    project_6.configure('INSTALLED_APPS += ["checks"]')
    assert project_6.tests_run("orders", "checks.integration", "checks.backend") == 33


UNDER_PYTEST_DJANGO = """
import pytest
from django.db import transaction
from freezegun import freeze_time
from mysite.bus import app
from orders.models import Order
from orders.tasks import charge
from postroad.core.urls import ConnectionURLs

@freeze_time("2020-01-02")
def test_inline(db, client, postroad_kit):
    client.post("/orders?cents=1999")
    with pytest.warns(RuntimeWarning, match="inline=True"):
        postroad_kit.drain()
    postroad_kit.drain(inline=True)
    assert Order.objects.get().paid == 1999

def test_a_forgotten_kit_is_named(db):
    with pytest.raises(ValueError, match="db.sqlite3, which is not a test's broker.*postroad_kit"):
        charge.enqueue(1)
    with pytest.raises(ValueError, match="postroad_kit"):
        charge.schedule("daily", every="1d").save(1)
    with pytest.raises(ValueError, match="postroad_kit"), transaction.atomic():
        charge.enqueue(1)

@pytest.mark.filterwarnings("error")
def test_a_named_broker_takes_sends(monkeypatch):
    app._registry.override(ConnectionURLs("sqlite:///named.db"))
    charge.enqueue(1)
    with pytest.warns(RuntimeWarning, match="real broker .*named.db.*postroad_kit"):
        charge.enqueue(2)
    monkeypatch.setenv("POSTROAD_BROKER", "sqlite:///named.db")
    charge.enqueue(3)
"""


def test_under_pytest_django_with_the_kit_and_without(project):
    (project.folder / "test_shop.py").write_text(UNDER_PYTEST_DJANGO)
    report = project.run("-m", "pytest", "test_shop.py").stdout
    assert "3 passed" in report
    assert "RuntimeWarning: This test sends to the real broker" in report
    queues = [
        json.loads(project.run("-m", "postroad", "queues", "--json", f"--broker={url}").stdout)
        for url in ("sqlite:///db.sqlite3", "sqlite:///named.db")
    ]
    assert [sum(queue["ready"] for queue in each) for each in queues] == [0, 3]


def test_a_worker_runs_django_tasks_that_committed(project_6):
    project_6.configure('TASKS["default"]["OPTIONS"]["keep_result"] = True')
    script = """
from contextlib import suppress
from django.db import transaction
from checks.elsewhere import say
with suppress(KeyError), transaction.atomic():
    say.enqueue("rolled back")
    raise KeyError
with transaction.atomic():
    result = say.using(queue_name="mail").enqueue("committed")
    result.refresh()
    print(result.id)
"""
    result_id = project_6.manage("shell", "-v0", "-c", script).stdout.strip()
    assert project_6.manage("postroad", "worker", "--burst").stdout == "committed\n"
    script = f"""
from checks.elsewhere import say
result = say.get_result({result_id!r})
print(result.status, result.args)
"""
    assert project_6.manage("shell", "-v0", "-c", script).stdout == "SUCCESSFUL ['committed']\n"


def use_postgresql(project, postgres_url):
    project.configure(f"""
from urllib.parse import unquote, urlsplit
url = urlsplit({postgres_url!r})
DATABASES = {{"default": dict(
    ENGINE="django.db.backends.postgresql", NAME=url.path[1:], HOST=url.hostname, PORT=url.port,
    USER=url.username, PASSWORD=unquote(url.password), CONN_MAX_AGE=None, CONN_HEALTH_CHECKS=True,
)}}
INSTALLED_APPS += ["checks"]""")
    bus = f"from postroad import App\napp = App('shop', broker={postgres_url!r})"
    (project.folder / "mysite/bus.py").write_text(bus)


def test_doctor_foresees_too_many_connections(project, postgres_url, spawn):
    def warnings():
        found = json.loads(project.manage("postroad", "doctor", "--json", "--window=0.1").stdout)
        return [each for each in found if each["check"] == "too-many-connections"]

    def worker(*flags):
        options = {"cwd": project.folder, "env": project.env}
        return spawn(sys.executable, "manage.py", "postroad", "worker", *flags, **options)

    use_postgresql(project, postgres_url)
    with (project.folder / "orders/tasks.py").open("a") as tasks:
        tasks.write("for n in range(15): app.task(f'slow{n}', concurrency=100)(lambda: None)")
    (before_any_worker,) = warnings()
    assert "--threads" in before_any_worker["remedy"]
    worker("--threads=20")
    until(lambda: not warnings())
    worker("--threads=1000")
    (with_both,) = until(warnings)
    assert with_both["evidence"].startswith("2 workers can run 1,0")


def test_on_postgresql_as_the_broker(project, postgres_url):
    use_postgresql(project, postgres_url)
    script = """
from contextlib import suppress
from django.core.management import call_command
from django.db import transaction
from checks.tasks import outlive_a_restart
with suppress(KeyError), transaction.atomic():
    outlive_a_restart.enqueue(0)
    raise KeyError
with transaction.atomic():
    for n in (1, 2, 3):
        outlive_a_restart.enqueue(n)
call_command("postroad", "worker", "--burst")
call_command("postroad", "dead", "list", "shop.outlive_a_restart", "--json")
"""
    done = project.manage("shell", "-v0", "-c", script)
    assert done.stdout.split() == ["1", "2", "3", "[]"]
    assert not (project.folder / "postroad.db").exists()


def test_a_store_elsewhere_is_refused_inside_atomic_but_not_after(project):
    (project.folder / "mysite/bus.py").write_text("from postroad import App\napp = App('shop')")
    script = """
from django.db import transaction
from orders.tasks import charge
with transaction.atomic():
    transaction.on_commit(lambda: print(bool(charge.enqueue(1).id)))
with transaction.atomic():
    charge.enqueue(2)
"""
    done = project.manage("shell", "-v0", "-c", script, code=1)
    assert done.stdout == "True\n"
    assert re.search(r"store must be Django's default database.*on_commit", done.stderr)


SENDS_ON_TWO_DATABASES = """
from contextlib import ExitStack
from django.db import transaction
from orders.tasks import charge
for aliases in ("ledger", "default ledger", "default ledger ledger", "default"):
    try:
        with ExitStack() as blocks:
            for alias in aliases.split():
                blocks.enter_context(transaction.atomic(using=alias))
            charge.enqueue(1)
            raise KeyError("joined")
    except (KeyError, ValueError) as error:
        print(error)
with transaction.atomic(using="ledger"):
    transaction.on_commit(lambda: charge.enqueue(2), using="ledger")
"""


A_VIEW_THAT_SENDS = """
from django.db import transaction
from django.http import HttpResponse
from django.urls import path
from orders.tasks import charge

def view(request):
    charge.enqueue(1)
    transaction.on_commit(lambda: charge.enqueue(2))
    return HttpResponse()

plain = transaction.non_atomic_requests(lambda request: view(request))
urlpatterns = [path("atomic", view), path("plain", plain)]
"""


def test_atomic_requests_on_another_database_refuses_no_send(project):
    project.configure("""
DATABASES["default"]["ATOMIC_REQUESTS"] = True
DATABASES["ledger"] = DATABASES["default"] | {"NAME": BASE_DIR / "ledger.sqlite3"}
ALLOWED_HOSTS += ["testserver"]""")
    (project.folder / "mysite/urls.py").write_text(A_VIEW_THAT_SENDS)
    script = "from django.test import Client; Client().get('/atomic'); Client().get('/plain')"
    project.manage("shell", "-v0", "-c", script)
    (queue,) = json.loads(project.manage("postroad", "queues", "--json").stdout)
    assert queue["ready"] == 4


@pytest.mark.parametrize("per_request", [False, True])
def test_a_send_inside_atomic_on_another_database_is_refused(project, per_request):
    project.configure(f"""
DATABASES["default"]["ATOMIC_REQUESTS"] = {per_request}
DATABASES["ledger"] = DATABASES["default"] | {{"NAME": BASE_DIR / "ledger.sqlite3"}}""")
    done = project.manage("shell", "-v0", "-c", SENDS_ON_TWO_DATABASES)
    ledger, both, nested, default = done.stdout.splitlines()
    assert re.search(r"must be Django's ledger database.*using='ledger'", ledger)
    assert "'default' and 'ledger' each have one open" in both  # This is no request.
    assert "each have one open" in nested
    assert "joined" in default
    (queue,) = json.loads(project.manage("postroad", "queues", "--json").stdout)
    assert queue["ready"] == 1


def test_commands_that_load_the_app_find_its_handlers(project):
    document = json.loads(project.manage("postroad", "asyncapi").stdout)
    assert list(document["channels"]) == ["task.shop.order.charge"]


@pytest.mark.parametrize(
    ("setting", "remedy"),
    [
        ("del POSTROAD_APP", 'as in POSTROAD_APP = "mysite.bus:app"'),
        ("POSTROAD_APP = 'mysite.bus:ap'", "Use mysite.bus:app."),
    ],
)
def test_a_wrong_setting_names_its_remedy(project, setting, remedy):
    project.configure(setting)
    assert remedy in project.manage("check", code=1).stderr
