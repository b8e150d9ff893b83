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


@pytest.mark.parametrize("password", ["hush/hush", "hush@hush", "hush#hush", "12/hush", "hush?x"])
def test_a_raw_password_is_refused_with_the_hint(password):
    with pytest.raises(ValueError, match="percent-encode") as refusal:
        BrokerURL(f"redis://me:{password}@127.0.0.1/0")
    assert "hush" not in str(refusal.value)


def test_an_unknown_scheme_is_named():
    with pytest.raises(ValueError, match="Did you mean 'sqlite'"):
        create_broker(BrokerURL("sqllite://x"))


def test_a_missing_extra_is_named(monkeypatch):
    for name in [name for name in sys.modules if name.startswith("postroad.backends.rabbitmq")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "pika", None)
    with pytest.raises(ValueError, match=r"postroad\[rabbitmq\]"):
        create_broker(BrokerURL("amqp://127.0.0.1:1"))
