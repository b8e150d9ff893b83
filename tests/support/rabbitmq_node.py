"""A private RabbitMQ node, with every port on loopback."""

import base64
import json
import os
import signal
import subprocess
from urllib.request import ProxyHandler, Request, build_opener

from tests.support.conda import fetch
from tests.support.ports import free_port, is_listening
from tests.support.waiting import until

USER, PASSWORD = "tester", "carrot-cake"
CONSUMER_TIMEOUT = 3
"""Seconds, not the usual half hour, so that every long handler in the suite outlasts it."""

_CONFIG = """
listeners.tcp.1 = 127.0.0.1:{port}
listeners.ssl.1 = 127.0.0.1:{tls_port}
ssl_options.certfile = {folder}/cert.pem
ssl_options.keyfile = {folder}/key.pem
ssl_options.verify = verify_none
management.tcp.ip = 127.0.0.1
management.tcp.port = {api_port}
distribution.listener.interface = 127.0.0.1
default_user = {user}
default_pass = {password}
consumer_timeout = {consumer_timeout}
"""
# A delay tier tries its next queue again after a second, not the usual three minutes.
# Stream replicas listen on every interface, unless they use TLS, whose options take an address.
_ADVANCED = """[
  {rabbit, [{channel_tick_interval, 1000}, {dead_letter_worker_publisher_confirm_timeout, 1000}]},
  {osiris, [
    {replication_transport, ssl},
    {replication_server_ssl_options,
      [{ip, {127,0,0,1}}, {certfile, "cert.pem"}, {keyfile, "key.pem"}]},
    {replication_client_ssl_options, [{verify, verify_none}]}
  ]}
]."""
# Schedulers that spin while idle would take the cores from the workers under test.
_NO_SPINNING = "+sbwt none +sbwtdcpu none +sbwtdio none"
_LOOPBACK_ONLY = "-start_epmd false -kernel inet_dist_use_interface {127,0,0,1}"


class PortMapper:
    """Erlang's epmd, through which nodes and rabbitmqctl find each other."""

    def __init__(self):
        self.programs = fetch("rabbitmq-server", ">=4")
        self.port = free_port()
        self._process = subprocess.Popen(
            [self.programs / "epmd", "-address", "127.0.0.1", "-port", str(self.port)],
            stderr=subprocess.DEVNULL,
        )
        until(lambda: is_listening(self.port))

    def stop(self):
        self._process.kill()
        self._process.wait()


class Node:
    """One RabbitMQ server. Nodes with the same `mapper` and `folder` can form a cluster."""

    def __init__(self, mapper, folder, name="rabbit", config=""):
        self.name = f"{name}@localhost"
        self.folder = folder / name
        self.folder.mkdir()
        self.port, self.tls_port, self.api_port = free_port(), free_port(), free_port()
        self.certificate = self.folder / "cert.pem"
        self._programs = mapper.programs
        self._process = None
        control_port = free_port()
        self._environment = os.environ | {
            "PATH": f"{mapper.programs}{os.pathsep}{os.environ['PATH']}",
            "HOME": str(folder),
            "ERL_AFLAGS": f"{_NO_SPINNING} {_LOOPBACK_ONLY}",
            "ERL_EPMD_PORT": str(mapper.port),
            "RABBITMQ_NODENAME": self.name,
            "RABBITMQ_DIST_PORT": str(free_port()),
            "RABBITMQ_CONFIG_FILE": str(self.folder / "rabbitmq.conf"),
            "RABBITMQ_ADVANCED_CONFIG_FILE": str(self.folder / "advanced.config"),
            "RABBITMQ_ENABLED_PLUGINS_FILE": str(self.folder / "plugins"),
            "RABBITMQ_MNESIA_BASE": str(self.folder / "data"),
            "RABBITMQ_LOG_BASE": str(self.folder / "log"),
            "RABBITMQ_CTL_DIST_PORT_MIN": str(control_port),
            "RABBITMQ_CTL_DIST_PORT_MAX": str(control_port),
            # With this the script becomes the VM. Otherwise the VM escapes to another group.
            "RUNNING_UNDER_SYSTEMD": "true",
        }
        self._configure(config)

    def launch(self):
        with (self.folder / "output").open("ab") as output:
            self._process = subprocess.Popen(
                [self._programs.parent / "lib/rabbitmq/sbin/rabbitmq-server"],
                env=self._environment,
                cwd=self.folder,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

    def wait_until_up(self):
        until(lambda: self._process.poll() is not None or is_listening(self.port), timeout=180)
        assert self._process.poll() is None, (self.folder / "output").read_text()
        until(lambda: is_listening(self.api_port) and is_listening(self.tls_port))

    def start(self):
        self.launch()
        self.wait_until_up()

    def kill(self):
        if self._process is not None and self._process.poll() is None:
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()

    def control(self, *arguments):
        program = self._programs.parent / "lib/rabbitmq/sbin/rabbitmqctl"
        done = subprocess.run(
            [program, *arguments], env=self._environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def api(self, method, path, body=None):
        login = base64.b64encode(f"{USER}:{PASSWORD}".encode()).decode()
        request = Request(
            f"http://127.0.0.1:{self.api_port}/api/{path}",
            data=None if body is None else json.dumps(body).encode(),
            headers={"Authorization": f"Basic {login}", "Content-Type": "application/json"},
            method=method,
        )
        with build_opener(ProxyHandler({})).open(request, timeout=60) as response:
            return json.loads(response.read() or "null")

    def _configure(self, more):
        settings = _CONFIG.format(
            **vars(self), user=USER, password=PASSWORD, consumer_timeout=CONSUMER_TIMEOUT * 1000
        )
        (self.folder / "rabbitmq.conf").write_text(settings + more)
        (self.folder / "advanced.config").write_text(_ADVANCED)
        (self.folder / "plugins").write_text("[rabbitmq_management].")
        request = "req -x509 -newkey rsa:2048 -nodes -days 2 -keyout key.pem -out cert.pem"
        subject = "-subj /CN=localhost -addext subjectAltName=IP:127.0.0.1"
        subprocess.run(
            [self._programs / "openssl", *request.split(), *subject.split()],
            cwd=self.folder,
            check=True,
            capture_output=True,
        )
