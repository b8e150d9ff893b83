import sys

import pytest

from postroad.backends import create_broker
from postroad.core.urls import BrokerURL


def test_sqlite_urls_follow_sqlalchemy(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert BrokerURL("sqlite:///a b.db").path == str(tmp_path / "a b.db")
    assert BrokerURL(f"sqlite+pysqlite:///{tmp_path}/x.db\n").path == str(tmp_path / "x.db")


@pytest.mark.parametrize("url", ["sqlite://x.db", "sqlite://", "sqlite:///:memory:"])
def test_a_sqlite_url_without_a_file_is_refused(url):
    with pytest.raises(ValueError, match="three slashes"):
        BrokerURL(url)


def test_an_encoded_password_is_decoded_and_never_shown():
    url = BrokerURL("amqp://me:p%2F%40%23w@a:1,[::1]/v?password=hush")
    assert (url.password, url.hosts, url.path) == ("p/@#w", [("a", 1), ("::1", None)], "v")
    assert f"{url} {url!r}" == "amqp://a:1,[::1]/v amqp://a:1,[::1]/v"


@pytest.mark.parametrize(
    "password",
    ["hush/hush", "hush@hush", "hush#hush", "12/hush", "hush?x", "12/hush?a=b", "a@hush?b=c"],
)
def test_a_raw_password_is_refused_with_the_hint(password):
    with pytest.raises(ValueError, match="percent-encode") as refusal:
        BrokerURL(f"redis://me:{password}@127.0.0.1/0")
    assert "hush" not in str(refusal.value)


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("password=a+b", "a+b"),
        ("password=a%20b", "a b"),
        ("password=a+b%2Bc", "a b+c"),
        ("user=me+1@corp.com", "me+1@corp.com"),
        ("options=-c+statement_timeout%3D3s", "-c statement_timeout=3s"),
        ("sslrootcert=/c++/ca.pem", "/c++/ca.pem"),
    ],
)
def test_an_option_arrives_as_it_was_meant(option, value):
    url = BrokerURL(f"postgresql://h/db?{option}")
    assert (url.query, str(url)) == ({option.partition("=")[0]: value}, "postgresql://h/db")


@pytest.mark.parametrize(
    "url", ["kafka://h?sasl.password", "redis+sentinel://h/m?sentinel_password"]
)
def test_a_plus_is_a_space_where_released_urls_rely_on_it(url):
    assert list(BrokerURL(f"{url}=a+b%2Bc+d").query.values()) == ["a b+c d"]
    assert list(BrokerURL(f"{url}=a+b").query.values()) == ["a b"]


def test_a_plus_is_a_space_in_the_path_of_a_file_that_has_one(tmp_path):
    (tmp_path / "my ca").touch()
    assert BrokerURL(f"amqps://h?cacertfile={tmp_path}/my+ca").query["cacertfile"][-5:] == "my ca"


def test_a_repeated_option_keeps_every_value():
    url = BrokerURL("postgresql:///db?host=a&host=b")
    assert (url.values("host"), url.query) == (["a", "b"], {"host": "b"})


def test_celerys_list_of_nodes_is_one_url():
    given = BrokerURL("pyamqp://me:hush@a:1//;pyamqp://me:hush@b//")
    for url in (given, BrokerURL(given.secret)):
        assert (str(url), url.password, url.path) == ("amqp://a:1,b//", "hush", "/")
        assert url.hosts == [("a", 1), ("b", None)]
    with pytest.raises(ValueError, match="differ in more than their hosts"):
        BrokerURL("amqp://a/one;amqp://b/two")


@pytest.mark.parametrize("scheme", ["unix", "redis+socket", "redis+unix"])
def test_a_redis_socket_has_one_form(scheme):
    url = BrokerURL(BrokerURL(f"{scheme}://:hush@/run/redis.sock?db=1").secret)
    assert (url.scheme, url.variant, url.path) == ("redis", "socket", "/run/redis.sock")
    assert (url.password, str(url)) == ("hush", "redis+socket:///run/redis.sock")


def test_a_sqlite_url_may_have_sqlalchemys_options(tmp_path):
    url = BrokerURL(f"sqlite:///{tmp_path}/a.db?timeout=5")
    create_broker(url)
    assert url.secret == f"sqlite:///{tmp_path}/a.db"
    with pytest.raises(ValueError, match="'mode' is not an option"):
        create_broker(BrokerURL(f"sqlite:///{tmp_path}/a.db?mode=memory"))


def test_an_unknown_scheme_is_named():
    with pytest.raises(ValueError, match="Did you mean 'sqlite'"):
        create_broker(BrokerURL("sqllite://x"))


def test_a_missing_extra_is_named(monkeypatch):
    for name in [name for name in sys.modules if name.startswith("postroad.backends.rabbitmq")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "pika", None)
    with pytest.raises(ValueError, match=r"postroad\[rabbitmq\]"):
        create_broker(BrokerURL("amqp://127.0.0.1:1"))
