import pytest

from postroad.backends.kafka import consumer
from tests.support.kafka_port import consumers
from tests.support.rigs.kafka import QUICK


@pytest.fixture(autouse=True)
def patience(monkeypatch):
    """These tests call the broker without a worker's retries, and check what a stop has stored.

    A test that must sit a timeout out sets a shorter one in its URL.
    """
    monkeypatch.setitem(QUICK, "socket.timeout.ms", 10_000)
    monkeypatch.setitem(QUICK, "socket.connection.setup.timeout.ms", 10_000)
    monkeypatch.setattr(consumer, "_LAST_COMMIT_TIMEOUT", 10)
    monkeypatch.setattr(consumer, "_SAVE_TIMEOUT", 10)


@pytest.fixture
def join(site):
    with consumers(site) as join:
        yield join
