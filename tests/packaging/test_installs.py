"""Postroad as its users get it: installed by pip, in a new environment outside the checkout."""

import os
import re
import shutil
import subprocess
import sys
import tomllib

import pytest

from tests.support.processes import ROOT, Process
from tests.support.rigs import BACKENDS
from tests.support.waiting import until
from tests.support.web import Client

pytestmark = pytest.mark.packaging

EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]

SHOP = """
from postroad import App

app = App("shop")

@app.task
def greet(name: str):
    print("hello", name)
"""


def run(*command, cwd, code=0):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == code, done.stdout + done.stderr
    return done


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The checkout as it is now, committed."""
    folder = tmp_path_factory.mktemp("repository")
    listing = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in listing.stdout.split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    git = "git", "-c", "user.name=test", "-c", "user.email=test@example.com"
    for step in ("init", "add --all", "commit --no-gpg-sign --no-verify --message=test"):
        run(*git, *step.split(), cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", repository, cwd=folder)
    (built,) = folder.glob("postroad-*.whl")
    return built


@pytest.fixture
def install(tmp_path):
    """Gives the folder of a new environment's programs."""

    def install(*requirements):
        programs = tmp_path / "venv/bin"
        run(sys.executable, "-m", "venv", "--without-pip", "venv", cwd=tmp_path)
        pip = sys.executable, "-m", "pip", "--python", programs / "python"
        run(*pip, "install", "--no-compile", *requirements, cwd=tmp_path)
        return programs

    return install


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_demo_runs_with_no_extra(source, install, wheel, repository, tmp_path):
    programs = install(wheel if source == "wheel" else f"git+{repository.as_uri()}")
    shown = run(programs / "postroad", "demo", cwd=tmp_path).stdout
    assert str(tmp_path / "venv") in shown  # Where it says that its code is.


def test_the_plain_install_is_typed_and_names_a_missing_extra(install, wheel, tmp_path):
    programs = install(wheel)
    assert list(tmp_path.glob("venv/lib/*/site-packages/postroad/py.typed"))
    for extra, *command in (
        ("dashboard", "dashboard", "--port=0"),
        ("postgres", "queues", "--broker=postgresql://127.0.0.1:1/db"),
        ("rabbitmq", "queues", "--broker=amqp://127.0.0.1:1"),
        ("redis", "queues", "--broker=redis://127.0.0.1:1"),
        ("kafka", "queues", "--broker=kafka://127.0.0.1:1"),
        ("sqs", "queues", "--broker=sqs://us-east-1"),
    ):
        refusal = run(programs / "postroad", *command, cwd=tmp_path, code=2)
        assert f"postroad[{extra}]" in refusal.stderr


def test_pytest_finds_the_fixture(install, wheel, tmp_path):
    programs = install(wheel, "pytest")
    test = "def test(postroad_kit):\n greet.enqueue('you')\n postroad_kit.drain()"
    (tmp_path / "test_shop.py").write_text(SHOP + test)
    assert "hello you" in run(programs / "pytest", "-s", "test_shop.py", cwd=tmp_path).stdout


@pytest.mark.on(*(backend for backend in BACKENDS if backend in EXTRAS))
def test_a_brokers_extra_works_alone(backend, rig, install, wheel, tmp_path):
    postroad, broker = install(f"{wheel}[{backend}]") / "postroad", f"--broker={rig.url}"
    (tmp_path / "shop.py").write_text(SHOP)
    run(postroad, "enqueue", "shop.greet", '{"name": "you"}', broker, cwd=tmp_path)
    worker = run(postroad, "worker", "shop:app", "--burst", broker, cwd=tmp_path)
    assert worker.stdout == "hello you\n"


def test_the_dashboards_extra_works_alone(install, wheel, tmp_path):
    postroad = install(f"{wheel}[dashboard]") / "postroad"
    run(postroad, "enqueue", "shop.greet", cwd=tmp_path)
    server = Process([postroad, "dashboard", "--port=0"], tmp_path / "log", cwd=tmp_path)
    try:
        client = Client(int(until(lambda: re.search(r"127.0.0.1:(\d+)/", server.log))[1]))
        page = client.get("/").text
        assert "shop.greet" in page
        assert client.get(re.search(r'href="([^"]+\.css)', page)[1]).status == 200
    finally:
        server.kill()


def test_all_is_every_extra_and_each_has_a_test(install, wheel, tmp_path):
    others = EXTRAS.keys() - {"all"}
    assert others <= {*BACKENDS, "dashboard", "msk"}
    modules = [f"postroad.backends.{extra}" for extra in others & {*BACKENDS}]
    modules.append("aws_msk_iam_sasl_signer")
    script = f"import postroad.dashboard.server, {', '.join(modules)}"
    run(install(f"{wheel}[all]") / "python", "-c", script, cwd=tmp_path)
