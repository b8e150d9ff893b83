import pytest

from tests.support.stored_schedules import saved, set_back


@pytest.mark.parametrize("twice", [False, True])
def test_skipped_time_counts_for_debounce(postroad_kit, app, twice):
    seen = []

    @app.task(key="doc", debounce="1h")
    def index(doc: str, version: int):
        seen.append((doc, version))

    index.enqueue("a", 1)
    index.enqueue("b", 1)
    postroad_kit.drain(skip="40m", twice=twice)
    index.enqueue("a", 2)
    postroad_kit.drain(skip="40m", twice=twice)
    assert set(seen) == {("b", 1)}
    postroad_kit.drain(twice=twice)
    assert seen == [("b", 1)] * (1 + twice) + [("a", 2)] * (1 + twice)


def test_tenants_take_turns_and_their_rates_slow_nothing_down(postroad_kit, app):
    seen = []

    @app.task(tenant="customer", tenant_concurrency=1, tenant_rate="1/h", concurrency=1)
    def deliver(customer: str):
        seen.append(customer)

    deliver.using(delay="1h").enqueue("c")
    for customer in "aaaab":
        deliver.enqueue(customer)
    postroad_kit.drain()
    assert ("b" in seen[:3], "".join(seen[3:])) == (True, "aac")


def test_a_schedule_is_saved_but_sends_no_tick(postroad_kit, app):
    @app.task
    def report(customer: str): ...

    report.schedule("acme", every="1m").save("acme")
    set_back(report, 3_600)
    postroad_kit.drain(skip="1h")
    assert (list(saved(report)), postroad_kit.sent(report)) == (["acme"], [])
