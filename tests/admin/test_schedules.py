"""Listing declared and stored schedules together."""

import pytest

from postroad import App
from postroad.admin import schedules
from postroad.runtime import io_thread


@pytest.mark.on("sqlite", "postgres", "redis")
def test_pages_of_schedules_follow_on_from_each_other(rig, monkeypatch):
    monkeypatch.setattr(schedules, "PAGE", 2)
    app = App("shop", broker=rig.url)
    report = app.task("report", cron="@daily", timezone="Europe/Paris")(lambda: None)
    sync = app.task("sync")(lambda: None)
    for name in ("b", "é", "a", "a b"):
        report.schedule(name, every="36h").save()
    sync.schedule("a", cron="0 9 * * *").save()

    def read(**options):
        registry = app._registry
        return io_thread.run(schedules.read_page(registry.connections(), [registry], **options))

    everything, has_more = read(limit=6)
    assert [(each.queue, each.name, each.when) for each in everything] == [
        ("shop.report", None, "@daily Europe/Paris"),
        *(("shop.report", name, "every 36h") for name in ("a", "a b", "b", "é")),
        ("shop.sync", "a", "0 9 * * * UTC"),
    ]
    assert not has_more
    for index, each in enumerate(everything):
        assert read(limit=1, after=each.position) == (everything[index + 1 :][:1], index < 4)
    assert read(limit=6, queue="shop.sync").schedules == everything[-1:]
