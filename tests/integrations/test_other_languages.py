"""The examples in Java and Node, on the real JMS client and the real Ponos."""

import re
import sys
from xml.etree import ElementTree

import pytest

from tests.support import maven, npm
from tests.support.cli import call_cli
from tests.support.processes import POSTROAD, ROOT
from tests.support.rabbitmq_node import PASSWORD, USER
from tests.support.rigs.rabbitmq import RabbitMQRig
from tests.support.waiting import until

JMS, PONOS = ROOT / "examples/jms", ROOT / "examples/ponos"


def lines(process, pattern, count=1):
    """Wait until the process has printed this many lines that match, and return their groups."""

    def found():
        assert process.is_running(), process.log
        matches = re.findall(pattern, process.log, re.MULTILINE)
        return matches if len(matches) >= count else None

    return until(found)


class Example:
    """Runs the Python side of an example."""

    def __init__(self, folder, spawn, **env):
        self._folder, self._spawn = folder, spawn
        self.env = env | {"PYTHONUNBUFFERED": "1"}

    def worker(self, app, *flags):
        worker = self._spawn(*POSTROAD, "worker", app, *flags, cwd=self._folder, env=self.env)
        until(lambda: worker.consumers or not worker.is_running())
        assert worker.consumers, worker.log
        return worker

    def run(self, *arguments):
        process = self._spawn(sys.executable, *arguments, cwd=self._folder, env=self.env)
        assert process.wait() == 0, process.log
        return process.log.split()


@pytest.fixture
def default_vhost(rig):
    """Ponos has no option for the virtual host, so it needs `/`."""
    rig.node.api("PUT", "vhosts/%2F", {})
    yield RabbitMQRig(rig.node, "%2F", rig.proxy)
    rig.node.api("DELETE", "vhosts/%2F")


@pytest.fixture
def start_ponos(default_vhost, spawn):
    env = {
        "NODE_PATH": str(npm.fetch(PONOS / "package.json")),
        "RABBITMQ_HOSTNAME": "127.0.0.1",
        "RABBITMQ_PORT": str(default_vhost.node.port),
        "RABBITMQ_USERNAME": USER,
        "RABBITMQ_PASSWORD": PASSWORD,
        "LOG_LEVEL": "warn",
        # These two keep Ponos from reporting to Datadog and Rollbar.
        "WORKER_MONITOR_DISABLED": "true",
        "ROLLBAR_KEY": "",
    }
    return lambda *flags: spawn(npm.node(), "mailer.js", *flags, cwd=PONOS, env=env)


@pytest.mark.on("rabbitmq")
def test_ponos_keeps_the_tid_and_hands_over_its_task_queue(default_vhost, start_ponos, spawn):
    example = Example(PONOS, spawn, POSTROAD_BROKER=default_vhost.url)
    receipt = r"^(\w+) sent the receipt for order (\d+) in flow (\S+)$"
    ponos = start_ponos()
    shop = example.worker("shop:app")
    lines(ponos, "mailer is ready")
    (first,) = example.run("shop.py", "7")
    assert lines(shop, receipt) == [("Ponos", "7", first)]

    def waiting():
        with default_vhost.plain_pika() as channel:
            declared = channel.queue_declare("mailer.receipt.send", passive=True)
        return declared.method.message_count

    ponos.kill()
    ponos = start_ponos("--no-tasks")
    lines(ponos, "mailer is ready")
    (second,) = example.run("shop.py", "8")
    until(waiting)
    successor = example.worker("mailer:app")
    lines(shop, f"^Postroad sent the receipt for order 8 in flow {second}$")
    assert "mailer.receipt.send already exists with other arguments" in successor.log

    # Ponos can still declare the queue, so there is a way back.
    assert successor.stop() == 0
    ponos.kill()
    lines(start_ponos(), "mailer is ready")
    (third,) = example.run("shop.py", "9")
    lines(shop, f"^Ponos sent the receipt for order 9 in flow {third}$")


@pytest.mark.on("rabbitmq")
def test_ponos_cannot_declare_a_queue_that_postroad_created(default_vhost, start_ponos, spawn):
    Example(PONOS, spawn, POSTROAD_BROKER=default_vhost.url).worker("mailer:app")
    ponos = start_ponos()
    assert ponos.wait() != 0
    assert "PRECONDITION_FAILED - inequivalent arg" in ponos.log


@pytest.mark.on("rabbitmq")
def test_jms_keeps_ids_names_and_tids(rig, spawn, tmp_path):
    store = f"sqlite:///{tmp_path}/store.db"
    example = Example(JMS, spawn, POSTROAD_BROKER=rig.url, POSTROAD_STORE=store)
    pom = ElementTree.parse(JMS / "pom.xml")
    jars = maven.fetch("jms", *(":".join(p.text for p in d) for d in pom.iter("dependency")))
    java = maven.java(), *maven.QUICK_JVM, "-cp", jars / "*"
    warehouse = spawn(*java, "Warehouse.java", rig.url, cwd=JMS)
    shop = example.worker("shop:app")
    lines(warehouse, "warehouse is ready")

    created, cancelled = example.run("shop.py")
    assert lines(warehouse, r"^got (\S+) (\S+) as (\S+) in flow (\S+)$", 2) == [
        ("order.created", '{"order_id":7}', created, "order-7"),
        ("order.cancelled", '{"order_id":6}', cancelled, "order-6"),
    ]
    task, event = lines(warehouse, r"^sent (ID:\S+)$", 2)
    # The two handlers print at once, so one's text may come before the other's newline.
    verb = "announced|charged"
    handled = rf"({verb}) order 7 as (\S+) in flow (\S+) after (\S+?)(?={verb}|$)"
    expected = [("announced", event, "order-7", created), ("charged", task, "order-7", created)]
    assert sorted(lines(shop, handled, 2)) == expected
    assert shop.stop() == 0

    # The log holds the event as Java sent it, so a replay is a true duplicate.
    replay = call_cli("replay", "shop.order.shipped", "--since=earliest", "--json", env=example.env)
    assert '"count": 1' in replay.stdout
    again = example.worker("shop:app", "--burst")
    assert again.wait() == 0
    assert "announced" not in again.log


def test_the_manual_quotes_the_examples():
    sources = "".join(path.read_text() for path in (*JMS.glob("*.*"), *PONOS.glob("*.*")))
    page = (ROOT / "docs/other-languages.md").read_text()
    examples = page[page.index("## Java") :]
    quoted = re.findall(r"```(?:python|java|js)\n(.*?)```", examples, re.DOTALL)
    assert len(quoted) >= 3
    assert [line for b in quoted for line in b.splitlines() if line.strip() not in sources] == []
