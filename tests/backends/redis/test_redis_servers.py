"""URLs, logins, TLS, unsupported servers and failover. Each test starts its own servers."""

import shutil
import ssl
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress

import pytest
import redis

from postroad import App
from postroad.backends import create_broker
from postroad.backends.shared.direct_socket import DirectSocket
from postroad.core.errors import ConfigError
from postroad.core.urls import BrokerURL
from tests.support.direct import WARM_UP, done, warm_up
from tests.support.ports import free_port
from tests.support.rigs.redis import Node, RedisRig
from tests.support.site import Site
from tests.support.waiting import TIMEOUT, until

pytestmark = pytest.mark.xdist_group("redis-servers")

LEAST_RIGHTS = "~postroad:* &postroad:* +@all -@dangerous +info"


def send(url, timeout=30):
    App("a", broker=url, send_timeout=timeout).task("t")(lambda: None).enqueue()


def with_login(node, login):
    return f"redis://{login}@127.0.0.1:{node.port}"


@contextmanager
def site_at(url, node, folder):
    with RedisRig(node) as rig:
        rig.url = url
        with Site(rig, folder) as site:
            yield site


def assert_works(site):
    site.deploy(key="key", groups={"a": {"start": "earliest"}})
    site.work.enqueue(1, key="k", script=["fail:1", "publish"])
    site.work.enqueue(3, key="k", script=["reject:no"])
    warm_up(site, lambda: site.work.enqueue(WARM_UP, key="other"))
    worker = site.worker()
    until(lambda: (sorted(done(site)), site.stats().dead) == ([1, 2], 1))
    return worker


@pytest.mark.parametrize(
    ("url", "remedy"),
    [
        ("redis+cluster://127.0.0.1:1", "does not run on Cluster"),
        ("redis://127.0.0.1:1,127.0.0.1:2", "does not run on Cluster"),
        ("redis://127.0.0.1:1/orders", "Give its number"),
        ("redis://127.0.0.1:1?replica=1", "Did you mean 'replicas'"),
        ("redis://127.0.0.1:1?fsync=maybe", "true or false"),
        ("redis://127.0.0.1:1?ssl_ca_certs=ca.pem", "Write rediss://"),
        ("rediss://127.0.0.1:1?ssl_ca_certs=missing.pem", "is not a file"),
        ("redis+sentinel://127.0.0.1:1", "Add its name"),
        ("redis://127.0.0.1:1/1?db=2", "the databases 1 and 2"),
        ("redis://127.0.0.1:1?db=orders", "Give a number"),
        ("redis://127.0.0.1:1?ssl_cert_reqs=required", "Write rediss://"),
        ("rediss://127.0.0.1:1?ssl_cert_reqs=maybe", "required or none"),
        ("unix://relative/missing.sock", "its absolute path"),
    ],
)
def test_a_bad_url_is_refused_with_the_remedy(url, remedy):
    with pytest.raises(ConfigError, match=remedy):
        create_broker(BrokerURL(url))


def test_an_encoded_password_connects_and_a_wrong_one_is_refused_without_being_shown():
    with Node('requirepass "a/b@c#d"') as node:
        send(with_login(node, ":a%2Fb%40c%23d"))
        for url in (with_login(node, ":hunter2"), with_login(node, "nobody:hunter2"), node.url):
            with pytest.raises(ConfigError, match="refused the login") as refusal:
                send(url)
            assert "hunter2" not in str(refusal.value)


def test_the_options_of_redis_py_choose_the_database_and_the_login():
    ignored = "socket_timeout=5&health_check_interval=30&decode_responses=True&protocol=3"
    with Node(f"user app on >a+b {LEAST_RIGHTS}") as node:
        send(f"{node.url}?db=3&username=app&password=a+b&{ignored}")
        assert list(node.ask("INFO", "keyspace")) == ["db3"]
        with pytest.raises(ConfigError, match="refused the login") as refusal:
            send(f"{node.url}?username=app&password=hunter2")
        assert "hunter2" not in str(refusal.value)


def test_a_server_on_a_unix_socket_works(tmp_path):
    with Node("unixsocket redis.sock") as node:
        path = node.folder / "redis.sock"
        with site_at(f"unix://{path}?db=2", node, tmp_path) as site:
            assert_works(site)
        send(f"redis+socket://{path}?virtual_host=3")
        assert list(node.ask("INFO", "keyspace")) == ["db2", "db3"]


def test_a_needless_password_and_a_missing_database_are_refused():
    with Node() as node:
        with pytest.raises(ConfigError, match="refused the login"):
            send(with_login(node, ":hunter2"))
        with pytest.raises(ConfigError, match="Use a lower number"):
            send(f"{node.url}/16")


@pytest.mark.parametrize(
    ("rights", "warnings"),
    [
        (LEAST_RIGHTS, []),
        ("~postroad:* resetchannels +@all -@dangerous", ["forbids INFO", "by polling alone"]),
    ],
    ids=["documented", "no-info-or-channels"],
)
def test_a_user_without_config_works(tmp_path, rights, warnings):
    with (
        Node(f"user app on >secret {rights}") as node,
        site_at(with_login(node, "app:secret"), node, tmp_path) as site,
    ):
        worker, possible = assert_works(site), ("forbids INFO", "by polling alone")
        until(lambda: [warning for warning in possible if warning in worker.log] == warnings)
        assert "secret" not in worker.log


@pytest.mark.parametrize("rights", ["~other:* +@all", "~* +@all -@scripting", "~* +@all -xadd"])
def test_a_user_with_too_few_rights_is_told_which_to_grant(rights):
    with Node(f"user app on >secret {rights}") as node, pytest.raises(ConfigError) as refusal:
        send(with_login(node, "app:secret"))
    assert LEAST_RIGHTS in str(refusal.value)


def test_a_server_that_can_lose_queues_draws_one_warning_for_each_reason(tmp_path):
    with (
        Node("appendonly no", "maxmemory-policy allkeys-lru") as node,
        site_at(node.url, node, tmp_path) as site,
    ):
        log = site.burst().log
        assert (log.count("Set appendonly yes"), log.count("allkeys-lru")) == (1, 1)
        with pytest.raises(ConfigError, match="fsync=true needs"):
            send(f"{node.url}?fsync=true")


def test_a_server_that_cannot_save_confirms_nothing_and_doctor_says_why(tmp_path):
    with Node("save 3600 1") as node, site_at(node.url, node, tmp_path) as site:
        (node.folder / "dump.rdb").mkdir()
        node.ask("BGSAVE")
        until(lambda: node.ask("INFO")["rdb_last_bgsave_status"] == "err")
        with pytest.raises(TimeoutError, match="may still have been stored"):
            send(node.url, timeout=1)
        doctor = site.cli("doctor")
        assert doctor.returncode == 1
        assert "MISCONF" in doctor.stderr


@pytest.mark.parametrize("database", [0, 1])
def test_cluster_is_refused(database):
    with (
        Node("cluster-enabled yes", f"cluster-port {free_port()}") as node,
        pytest.raises(ConfigError, match="node of a Cluster"),
    ):
        send(f"{node.url}/{database}")


def test_fsync_makes_a_send_wait_for_the_disk():
    with Node() as node:
        if node.ask("INFO")["redis_version"].startswith("7.0."):
            pytest.skip("WAITAOF came with 7.2")
        send(f"{node.url}?fsync=true")
        assert node.ask("INFO", "commandstats")["cmdstat_waitaof"]["calls"] >= 1


def test_a_server_that_is_loading_its_data_is_waited_for_although_it_reports_aof_off(caplog):
    def is_loading():
        with suppress(redis.ConnectionError):
            return node.ask("INFO")["loading"]

    with Node("key-load-delay 200") as node, ThreadPoolExecutor() as pool:
        if node.ask("INFO")["redis_version"].startswith("7.0."):
            pytest.skip("WAITAOF came with 7.2")
        node.ask("EVAL", "for _ = 1, 300000 do redis.call('INCR', 'n') end", 0)
        node.kill()
        pool.submit(node.start)  # It would take a minute to load those commands.
        until(is_loading)
        sending = pool.submit(send, f"{node.url}?fsync=true", TIMEOUT)
        until(lambda: "loading" in caplog.text or sending.done())
        node.ask("CONFIG", "SET", "key-load-delay", 0)
        sending.result()
    assert "AOF off" not in caplog.text


def test_a_send_is_not_confirmed_without_the_replicas_that_the_url_asks_for():
    with Node() as node, pytest.raises(TimeoutError, match="may still have been stored"):
        send(f"{node.url}?replicas=1", timeout=1)


def test_a_direct_send_waits_for_the_replicas_too(tmp_path):
    with Node() as node, site_at(f"{node.url}?replicas=1", node, tmp_path) as site:
        with Node(f"replicaof 127.0.0.1 {node.port}"):
            site.deploy(send_timeout=90)
            warm_up(site)
        site.app._registry.producer().buffer.timeout = 7  # WAIT itself gives up after 5 s.
        with pytest.raises(TimeoutError, match="may still have been stored"):
            site.work.enqueue(1)


@pytest.mark.skipif(not shutil.which("openssl"), reason="openssl makes the certificate")
def test_tls_checks_both_ends(tmp_path, monkeypatch):
    def connect_slowly(*args):
        """The server's session tickets then arrive before the first direct request."""
        connected = DirectSocket(*args)
        until(lambda: connected._input.poll(0))
        return connected

    monkeypatch.setattr("postroad.backends.redis.direct.DirectSocket", connect_slowly)
    cert, key, port = tmp_path / "cert.pem", tmp_path / "key.pem", free_port()
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test"
    options = ["-addext", "subjectAltName=IP:127.0.0.1", "-out", cert, "-keyout", key]
    subprocess.run([*request.split(), *options], check=True, capture_output=True)
    files = [f"tls-cert-file {cert}", f"tls-key-file {key}", f"tls-ca-cert-file {cert}"]
    query = f"ssl_ca_certs={cert}&ssl_certfile={cert}&ssl_keyfile={key}"
    with Node(f"tls-port {port}", *files) as node:
        with site_at(f"rediss://127.0.0.1:{port}?{query}", node, tmp_path) as site:
            assert_works(site)
        unknown = f"valkeys://127.0.0.1:{port}?ssl_certfile={cert}&ssl_keyfile={key}"
        misnamed = f"rediss://localhost:{port}?{query}"
        send(f"{unknown}&ssl_cert_reqs=none")
        send(f"{unknown}&ssl_cert_reqs=CERT_NONE")
        send(f"{misnamed}&ssl_cert_reqs=required&ssl_check_hostname=False")
        for url in (
            unknown,
            misnamed,
            f"{unknown}&ssl_cert_reqs=optional",
            f"{unknown}&ssl_check_hostname=false",
        ):
            with pytest.raises(ConfigError, match="is not trusted"):
                send(url)


@pytest.mark.skipif(not shutil.which("openssl"), reason="openssl makes the certificate")
def test_an_authority_without_key_usage_is_trusted(tmp_path, monkeypatch):
    def create_strict(create=ssl.create_default_context, **options):
        context = create(**options)
        context.verify_flags |= ssl.VERIFY_X509_STRICT  # The default from Python 3.13.
        return context

    monkeypatch.setattr(ssl, "create_default_context", create_strict)
    port = free_port()
    request = "openssl req -x509 -newkey rsa:2048 -nodes"
    for options in (
        "-subj /CN=authority -out ca.pem -keyout ca.key",
        "-subj /CN=test -out cert.pem -keyout key.pem -CA ca.pem -CAkey ca.key"
        " -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE",
    ):
        command = f"{request} {options}".split()
        subprocess.run(command, check=True, capture_output=True, cwd=tmp_path)
    files = [f"tls-cert-file {tmp_path}/cert.pem", f"tls-key-file {tmp_path}/key.pem"]
    with Node(f"tls-port {port}", "tls-auth-clients no", *files) as node:
        send(f"rediss://127.0.0.1:{port}?ssl_ca_certs={tmp_path}/ca.pem")
        assert node.ask("XLEN", "postroad:{a.t}:back") == 1


@pytest.fixture
def sentinel_setup():
    """A primary, its replica, and a Sentinel that knows both."""

    def sees_a_healthy_replica():
        replicas = sentinel.ask("SENTINEL", "REPLICAS", "main")
        return replicas and {"slave", "ok"} <= set(replicas[0])

    with ExitStack() as nodes:
        primary = nodes.enter_context(Node("repl-diskless-sync-delay 0"))
        replica = nodes.enter_context(Node(f"replicaof 127.0.0.1 {primary.port}"))
        until(lambda: replica.ask("INFO")["master_link_status"] == "up")
        watch = [f"monitor main 127.0.0.1 {primary.port} 1", "failover-timeout main 5000"]
        sentinel = nodes.enter_context(Node(*(f"sentinel {w}" for w in watch), sentinel=True))
        until(sees_a_healthy_replica)
        yield primary, replica, sentinel


@pytest.mark.parametrize("cause", ["killed", "demoted"])
def test_senders_and_workers_follow_a_failover(sentinel_setup, tmp_path, cause):
    primary, replica, sentinel = sentinel_setup
    with Node(sentinel=True) as gone:
        hosts = f"127.0.0.1:{gone.port},127.0.0.1:{sentinel.port}"
    url = f"redis+sentinel://{hosts}/main/2?replicas=1"

    def is_promoted():
        with suppress(redis.ConnectionError):  # Sentinel drops its clients as it promotes it.
            return replica.ask("INFO")["role"] == "master"

    with site_at(url, replica, tmp_path) as site:
        site.deploy(key="key", send_timeout=90)
        worker = site.worker()
        for n in range(20):
            site.work.enqueue(n, key=f"k{n % 4}", script=["wait:go"])
        site.wait_started(4)
        if cause == "killed":
            primary.kill()
            # With this from the start, a node that only stalls would count as down.
            sentinel.ask("SENTINEL", "SET", "main", "down-after-milliseconds", 2_000)
            until(is_promoted)
            primary.start()  # It takes writes, unaware, until Sentinel makes it a replica.
        else:
            sentinel.ask("SENTINEL", "FAILOVER", "main")
            until(is_promoted)
        for n in range(20, 40):
            site.work.enqueue(n, key=f"k{n % 4}")
        site.open("go")
        site.wait_done(range(40))
        assert len(worker.consumers) == 1
        for k in range(4):
            assert list(dict.fromkeys(site.done(key=f"k{k}"))) == list(range(k, 40, 4))


def test_mixing_up_the_roles_is_explained(sentinel_setup):
    _, replica, sentinel = sentinel_setup
    with pytest.raises(ConfigError, match="is a Sentinel"):
        send(sentinel.url)
    with pytest.raises(ConfigError, match="no primary named 'other'"):
        send(f"redis+sentinel://127.0.0.1:{sentinel.port}/other")
    with pytest.raises(TimeoutError, match="leads to a replica"):
        send(replica.url, timeout=2)
