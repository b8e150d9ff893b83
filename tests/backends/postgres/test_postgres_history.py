"""The size of the history table, and history that the first release wrote."""

import pytest

from postroad.backends.postgres import schema
from postroad.runtime import io_thread

pytestmark = pytest.mark.on("postgres")

ADD_PAGES = """
SELECT postroad.add_history(jsonb_build_object('keep', 0, 'content', '', 'labels', labels))
FROM (SELECT jsonb_agg(gen_random_uuid()) AS labels
      FROM generate_series(1, 150000) n GROUP BY n / 1000) AS pages
"""


def test_history_stops_growing_though_every_label_is_new(site, rig):
    site.json("queues")
    sizes = []
    for _ in range(6):
        rig.query(ADD_PAGES)
        rig.query("SELECT postroad.tidy_history(NULL)")
        rig.query("VACUUM postroad.history")
        sizes += rig.query("SELECT pg_indexes_size('postroad.history')")[0]
    print(sizes)
    assert sizes[-1] < 1.15 * sizes[-3]


def test_pages_from_before_the_upgrade_are_found(site, rig, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(schema, "STEPS", schema.STEPS[:6])
        rig.query(schema.migration_script())
    rig.query("""SELECT postroad.add_history('{"keep": 600, "content": "old", "labels": ["a"]}')""")
    store = site.app._registry.connections().store
    io_thread.run(store.add_history("new", ["a", "b"], 600))
    assert io_thread.run(store.find_history("a", 10)) == ["new", "old"]
    assert io_thread.run(store.find_history("b", 10)) == ["new"]
