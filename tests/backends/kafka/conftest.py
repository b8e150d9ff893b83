import pytest

from tests.support.kafka_port import consumers


@pytest.fixture
def join(site):
    with consumers(site) as join:
        yield join
