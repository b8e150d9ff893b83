"""Private Kafka nodes, each both broker and controller, with every port on loopback."""

import os
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory

from filelock import FileLock

from tests.support import maven
from tests.support.ports import free_port
from tests.support.waiting import TIMEOUT, until

VERSION = "4.3.2"

_CLUSTER_ID = "cG9zdHJvYWQtdGVzdHMtMQ"
_STARTED = "Kafka Server started"
_ARCHIVE_AT_EXIT = "-XX:ArchiveClassesAtExit"
_PROPERTIES = {
    "process.roles": "broker,controller",
    "controller.listener.names": "CONTROLLER",
    "inter.broker.listener.name": "PLAINTEXT",
    "auto.create.topics.enable": "false",
    # Groups form at once, and may have sessions as short as the leases in tests.
    "group.initial.rebalance.delay.ms": 0,
    "group.min.session.timeout.ms": 100,
    # A node that was killed cannot register again until its session has ended.
    "broker.heartbeat.interval.ms": 500,
    "broker.session.timeout.ms": 4_000,
    # The rest saves time, memory and disk.
    "offsets.topic.num.partitions": 1,
    "log.index.size.max.bytes": 2**20,  # A killed node cannot start again if an index is full.
    "log.segment.delete.delay.ms": 0,
    "log.cleaner.dedupe.buffer.size": 2**21,
    "num.network.threads": 1,
    "num.io.threads": 4,
    "background.threads": 2,
    "group.coordinator.threads": 1,
}
_JVM = (
    "-Xms256m",
    "-Xmx768m",
    "-Djava.net.preferIPv4Stack=true",
    "-Dorg.slf4j.simpleLogger.showDateTime=true",
    "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn",
    "-Dorg.slf4j.simpleLogger.log.kafka.server.KafkaRaftServer=info",  # It logs `_STARTED`.
)


def libs():
    return maven.fetch(
        "kafka",
        f"org.apache.kafka:kafka_2.13:{VERSION}",
        f"org.apache.kafka:kafka-tools:{VERSION}",
        "org.slf4j:slf4j-simple:1.7.36",
    )


class Node:
    """One Kafka server, which by itself is a cluster of one.

    `properties` overrides the server's settings, and may be changed before any start. `listeners`
    maps the names of further listeners to their protocols, as in `{"SECURE": "SASL_SSL"}`, and
    `ports` has the port of each. `jvm` replaces the flags that favour a quick start over speed.
    """

    def __init__(self, folder, properties=(), *, listeners=(), node_id=1, jvm=maven.QUICK_JVM):
        self.id = node_id
        self.folder = folder / f"kafka{node_id}"
        self.folder.mkdir()
        protocols = {"PLAINTEXT": "PLAINTEXT", "CONTROLLER": "PLAINTEXT", **dict(listeners)}
        self.ports = {name: free_port() for name in protocols}
        self.port = self.ports["PLAINTEXT"]
        self.address = f"127.0.0.1:{self.port}"
        self.voter = f"{node_id}@127.0.0.1:{self.ports['CONTROLLER']}"
        self.properties = _PROPERTIES | {
            "node.id": node_id,
            "log.dirs": self.folder / "data",
            "controller.quorum.voters": self.voter,
            "listeners": ",".join(f"{k}://127.0.0.1:{port}" for k, port in self.ports.items()),
            "listener.security.protocol.map": ",".join(f"{k}:{v}" for k, v in protocols.items()),
            "offsets.topic.replication.factor": 1,
            **dict(properties),
        }
        self.classes = None
        """A folder of more classes for the server, such as a policy."""
        self._jvm = jvm
        self._process = None
        self._output = self.folder / "output"
        self._earlier_starts = 0

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.kill()
            raise
        return self

    def __exit__(self, *_):
        self.kill()

    @property
    def output(self):
        """The warnings and errors that it has logged."""
        return self._output.read_text(errors="replace") if self._output.exists() else ""

    def format(self, *arguments):
        """Prepare its disk. The first start does so, unless a test needs `--add-scram` or such."""
        command = ["format", "--cluster-id", _CLUSTER_ID, "--config", self._write_properties()]
        self.run("kafka.tools.StorageTool", *command, *arguments)

    def run(self, main_class, *arguments):
        """Run one of Kafka's own tools, and return what it prints."""
        done = subprocess.run(self._java(main_class, *arguments), capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def launch(self):
        if not (self.folder / "data").exists():
            self.format()
        self._earlier_starts = self.output.count(_STARTED)
        with self._output.open("ab") as output:
            self._process = subprocess.Popen(
                self._java("kafka.Kafka", self._write_properties()),
                cwd=self.folder,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )

    def wait_until_up(self):
        def is_up():
            assert self._process.poll() is None, self.output
            return self.output.count(_STARTED) > self._earlier_starts

        until(is_up, timeout=180)

    def start(self):
        self.launch()
        self.wait_until_up()

    def stop(self):
        """Shut down as in a planned restart, which first hands its partitions over."""
        self._process.terminate()
        self._process.wait(TIMEOUT)

    def kill(self):
        if self._process is not None:
            self._process.kill()
            self._process.wait()

    def _write_properties(self):
        path = self.folder / "node.properties"
        path.write_text("".join(f"{name}={value}\n" for name, value in self.properties.items()))
        return path

    def _java(self, *arguments):
        path = os.pathsep.join(str(each) for each in (libs() / "*", self.classes) if each)
        is_archiving = any(flag.startswith(_ARCHIVE_AT_EXIT) for flag in self._jvm)
        archive = [] if is_archiving else [f"-XX:SharedArchiveFile={_class_archive()}"]
        return [maven.java(), *self._jvm, *_JVM, *archive, "-cp", path, *arguments]


def cluster(folder, size=3, properties=(), **options):
    """Nodes that form one cluster. Launch them all before waiting for any, since they vote."""
    replicas = {"offsets.topic.replication.factor": size, "default.replication.factor": size}
    properties = replicas | dict(properties)
    nodes = [Node(folder, properties, node_id=n + 1, **options) for n in range(size)]
    for node in nodes:
        node.properties["controller.quorum.voters"] = ",".join(each.voter for each in nodes)
    return nodes


def _class_archive():
    """The classes that a node loads, already parsed and verified, which shortens every start."""
    path = libs().parent / "classes.jsa"
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            jvm = (*maven.QUICK_JVM, f"{_ARCHIVE_AT_EXIT}={path}")
            with TemporaryDirectory() as folder, Node(Path(folder), jvm=jvm) as node:
                node.stop()
    return path
