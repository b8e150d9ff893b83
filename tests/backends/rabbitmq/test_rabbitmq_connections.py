"""TLS, logins, failover, and a broker that blocks or refuses sends."""

import logging
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from urllib.parse import quote

import pytest

from postroad import QueueFull
from postroad.core.envelope import Envelope, Outgoing
from postroad.core.errors import ConfigError, InvalidPayload
from postroad.core.specs import QueueSpec
from postroad.runtime import io_thread
from tests.support.direct import done, warm_up
from tests.support.ports import free_port
from tests.support.proxy import Proxy
from tests.support.rabbitmq_node import PASSWORD, USER
from tests.support.waiting import until

pytestmark = pytest.mark.on("rabbitmq")


def test_tls_works_with_a_trusted_certificate_only(site, rig):
    url = rig.url_for(rig.node.tls_port, scheme="amqps")
    site.deploy(url=url)
    with pytest.raises(ConfigError, match=r"is not trusted: .*cacertfile"):
        site.work.enqueue(0)
    site.deploy(url=f"{url}?cacertfile={rig.node.certificate}")
    site.work.enqueue(1, script=["fail:1"], pad="x" * 1_000_000)
    site.worker()  # A burst can end while a slow broker moves the retry out of its tier.
    assert until(site.done) == [1]


def test_direct_sends_work_over_tls_and_with_small_frames(site, rig):
    url = rig.url_for(rig.node.tls_port, scheme="amqps")
    site.deploy(url=f"{url}?cacertfile={rig.node.certificate}&frame_max=8192")
    sent = warm_up(site, lambda: site.work.enqueue(1, pad="x" * 16_000))
    site.burst()
    assert site.done() == [1] * sent


def test_a_direct_send_outwaits_an_alarm_and_is_stored_once(site, rig):
    site.deploy(send_timeout=90)
    warm_up(site)
    with ThreadPoolExecutor() as pool:
        with rig.refusing_writes():
            sending = pool.submit(site.work.enqueue, 1)
            until(
                lambda: any(c.get("state") == "blocked" for c in rig.node.api("GET", "connections"))
            )
        sending.result()
    site.burst()
    assert done(site) == [1]


def test_a_direct_send_outwaits_a_slow_queue_and_is_stored_once(site, rig, monkeypatch):
    def tell_queue(action):
        queue = f'rabbit_misc:r(<<"{rig.vhost}">>, queue, <<"shop.work">>)'
        process = f"amqqueue:get_pid(element(2, rabbit_amqqueue:lookup({queue})))"
        rig.node.control("eval", f"sys:{action}({process}).")

    site.deploy(send_timeout=90)
    warm_up(site)
    sender, written = site.app._registry.connection().broker.backend.direct_sender, []
    write = sender._write
    monkeypatch.setattr(sender, "_write", lambda *frames: (written.append(frames), write(*frames)))
    tell_queue("suspend")
    with ThreadPoolExecutor() as pool:
        try:
            sending = pool.submit(site.work.enqueue, 1)
            until(lambda: len(written) >= 3)  # The message, and two requests for a sign of life.
        finally:
            tell_queue("resume")
        sending.result()
    site.burst()
    assert done(site) == [1]


def test_the_urls_of_other_clients_work(site, rig):
    tls = rig.url_for(rig.node.tls_port, scheme="amqps")
    urls = [
        f"{rig.url}?heartbeat=30&connection_timeout=20000&channel_max=100&frame_max=8192",
        f"{rig.url}?connection_attempts=3&retry_delay=1&auth_mechanism=PLAIN&channel_max=0",
        ";".join(rig.url_for(port, scheme="pyamqp") for port in (free_port(), rig.node.port)),
        f"{tls}?verify=verify_none",
    ]
    for n, url in enumerate(urls):
        site.deploy(url=url)
        site.work.enqueue(n, pad="x" * 100_000)
    assert site.stats().ready == len(urls)
    site.deploy(url=f"{tls}?cacertfile={rig.node.certificate}&server_name_indication=elsewhere")
    with pytest.raises(ConfigError, match="not valid for 'elsewhere'"):
        site.work.enqueue(9)


def test_an_encoded_password_connects_and_no_password_is_ever_shown(site, rig, caplog):
    caplog.set_level(logging.DEBUG)
    password, everything = "s/e@c#ret", dict.fromkeys(["configure", "write", "read"], ".*")
    rig.node.api("PUT", "users/odd", {"password": password, "tags": ""})
    rig.node.api("PUT", f"permissions/{rig.vhost}/odd", everything)
    site.deploy(url=rig.url.replace(f"{USER}:{PASSWORD}", f"odd:{quote(password, safe='')}"))
    site.work.enqueue(1)
    for url in (rig.url.replace(PASSWORD, "wrong-secret"), f"{rig.url}-missing"):
        worker = site.worker(url=url, wait=False)
        assert worker.wait() != 0
        assert "user, password and virtual host" in worker.log
        assert not any(word in worker.log for word in ("wrong-secret", PASSWORD, "Traceback"))
    assert not [record for record in caplog.records if record.name.startswith("pika")]


def test_a_worker_and_the_doctor_warn_of_an_old_server(site, caplog):
    broker = site.app._registry.connection().broker.backend

    def old_server_findings():
        io_thread.run(broker.declare([QueueSpec("shop.work")]))
        found = io_thread.run(broker.inspector.check_health())
        return [each.severity for each in found if each.check == "old-server"]

    assert (old_server_findings(), "Upgrade" in caplog.text) == ([], False)
    broker._connector.current.client.server_properties["version"] = "3.13.7"
    assert old_server_findings() == ["warning"]
    assert "RabbitMQ 3.13.7 ignores the priorities" in caplog.text


def test_a_missing_permission_is_named(site, rig):
    nothing = dict.fromkeys(["configure", "write", "read"], "^$")
    rig.node.api("PUT", f"permissions/{rig.vhost}/{USER}", nothing)
    with pytest.raises(ConfigError, match="Give the user configure, write and read"):
        site.work.enqueue(1)


def test_the_next_host_is_used_when_one_is_down_or_goes_away(site, rig):
    with Proxy(rig.node.port) as second:
        site.deploy(url=rig.url_for(free_port(), second.port, rig.node.port))
        worker = site.worker()
        site.work.enqueue(1)
        site.wait_done([1])
    site.work.enqueue(2)
    site.wait_done([2])
    assert "pika" not in worker.log


class IdleTimeoutProxy(Proxy):
    """Ends a connection once either side has been silent for 7 s."""

    def _pump(self, source, sink):
        with suppress(OSError):
            source.settimeout(7)
        super()._pump(source, sink)


def test_a_long_lease_survives_a_proxy_that_drops_idle_connections(site, rig):
    with IdleTimeoutProxy(rig.node.port) as proxy:
        site.worker(url=rig.url_for(proxy.port), lease="10m")
        site.work.enqueue(1, script=["sleep:9"])
        until(lambda: site.done() or len(site.runs()) > 1)
    assert [(run.ok, run.redelivered) for run in site.runs()] == [(True, False)]


def test_a_memory_alarm_refuses_sends_and_stalls_no_consumer(site, rig):
    site.deploy(concurrency=2, prefetch=2)
    for n in range(40):
        site.work.enqueue(n, script=[["fail:1"], ["reject:no"], [], []][n % 4])
    site.app._registry.producer().buffer.timeout = 3  # Too short for creating the queue.
    with rig.refusing_writes():
        with pytest.raises(QueueFull, match="low on memory"):
            site.work.enqueue(40)
        site.worker()
        site.wait_done([n for n in range(40) if n % 4 > 1])
        assert site.json("queues")[0]["dead"] == 0
    site.wait_done(range(0, 40, 4))
    until(lambda: site.stats().dead == 10)
    assert len([run for run in site.runs() if run.n < 40]) == 50


def test_a_message_over_the_brokers_limit_is_refused_alone(site):
    registry = site.app._registry
    queue, broker = registry.handlers["shop.work"].spec, registry.connection().broker.backend
    bodies = [b'{"n": 1}', b" " * (16 * 2**20 + 1), b'{"n": 2}']
    envelopes = [Envelope(f"m{n}", "work", None, "t", None, 0, b) for n, b in enumerate(bodies)]
    refused = io_thread.run(broker.send([Outgoing(queue, envelope) for envelope in envelopes]))
    assert (list(refused), type(refused[1])) == ([1], InvalidPayload)
    assert "max_message_size" in str(refused[1])
    site.burst()
    assert set(site.done()) == {1, 2}
