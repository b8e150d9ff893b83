"""The index that finds dead letters by id or key."""

import pytest

from postroad.admin import Admin
from postroad.backends.redis.entries import to_meta
from postroad.core.envelope import Envelope

pytestmark = pytest.mark.on("redis")

DEAD = "postroad:{shop.work}:dead"
INDEX = f"{DEAD}:index"
COUNT = 2_500
HOT = [f"id{n}" for n in range(0, COUNT, 2)]

_ADD_LETTERS = """
for n, meta in ipairs(ARGV) do
  redis.call('XADD', KEYS[1], '1000-' .. n, 'meta', meta, 'body', '{}',
    'failure', '{"error":"no","traceback":"","attempts":1}')
end
"""


@pytest.fixture
def admin(site, rig):
    """The queue has letters that are not indexed, all from one millisecond. Half share a key."""
    site.deploy(key="key")
    site.work.enqueue(0, "new", ["reject:no"])
    keys = (f"k{n}" if n % 2 else "hot" for n in range(COUNT))
    envelopes = (Envelope(f"id{n}", "work", key, "t", None, 1, b"") for n, key in enumerate(keys))
    rig.ask("EVAL", _ADD_LETTERS, 1, DEAD, *map(to_meta, envelopes))
    return Admin(site.app)


def found(admin, **selectors):
    return [letter.id for letter in admin.dead("shop.work", **selectors)]


def test_a_search_indexes_old_letters_once_and_then_reads_no_others(admin, rig):
    def reads():
        return rig.ask("INFO", "commandstats")["cmdstat_xrange"]["calls"]

    assert found(admin, key="hot") == HOT
    before = reads()
    assert found(admin, ids=["id2001", "id9", "id10", "gone"]) == ["id9", "id10", "id2001"]
    assert found(admin, key="k7") == ["id7"]
    assert reads() - before < 20
    assert found(admin, ids=HOT) == HOT


def test_a_new_letter_is_indexed_as_it_is_written_and_leaves_with_it(admin, site, rig):
    assert admin.purge_dead("shop.work", key="hot") == len(HOT)
    site.burst()
    assert rig.ask("ZCARD", INDEX) == 2 * (COUNT - len(HOT) + 1) + 1
    assert admin.redrive("shop.work", key="new") == 1
    assert rig.ask("ZCARD", INDEX) == 2 * (COUNT - len(HOT)) + 1
    admin.purge_dead("shop.work")
    assert not rig.ask("EXISTS", INDEX)


def test_a_server_that_is_short_of_memory_is_searched_without_the_index(admin, site, rig):
    site.burst()
    with rig.refusing_writes():
        assert found(admin, key="hot") == HOT
    rig.ask("CONFIG", "SET", "maxmemory", rig.ask("INFO", "memory")["used_memory"] * 6 // 5)
    try:
        assert found(admin, key="k7") == ["id7"]
        assert len(found(admin, key="new")) == 1
    finally:
        rig.ask("CONFIG", "SET", "maxmemory", 0)
    assert not rig.ask("EXISTS", INDEX)
