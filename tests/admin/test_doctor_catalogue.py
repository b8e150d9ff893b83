"""Staged incidents, each with its true cause, and healthy situations.

The doctor is asked at the start of each, ten minutes in, and after the workers have restarted.
"""

import math
import re

import pytest

from postroad import Snooze
from tests.admin.simulation import Simulation

ADD_WORKERS, REJECT = r"[Aa]dd (\d+ )?worker", "Reject"
FOUR_A_SECOND = {"before": 1, "concurrency": 1, "usual": 0.25}
"""A worker that few messages overload, which keeps the simulation quick."""
INCIDENTS, HEALTHY = [], []


def incident(check, says, never=(ADD_WORKERS, REJECT), before=10, **options):
    """`says` is in the finding, and no advice matches `never`. `before` is the usual traffic."""

    def add(stage):
        INCIDENTS.append(
            pytest.param(stage, check, says, never, before, options, id=stage.__name__)
        )

    return add


def healthy(allowed=(), before=10, **options):
    """The doctor has nothing but notes to give, and the `allowed` warnings."""
    return lambda stage: HEALTHY.append(
        pytest.param(stage, allowed, before, options, id=stage.__name__)
    )


@incident("slow-dependency", "50 ms is usual", before=20)
def calls_go_from_50_ms_to_a_second(shop):
    shop.seconds = lambda call: 1


@incident("slow-dependency", "50 ms is usual", before=20, concurrency=2)
def calls_become_so_slow_that_few_end(shop):
    shop.seconds = lambda call: 4.5


@incident("slow-dependency", "50 ms is usual", before=20, concurrency=2)
def a_third_of_the_calls_become_slow(shop):
    shop.seconds = lambda call: 0.05 if call.n % 3 else 1


@incident("slow-dependency", "is usual", before=20, concurrency=2)
def calls_get_slower_little_by_little(shop):
    start = shop.now
    shop.seconds = lambda call: 0.05 + (shop.now - start) / 600
    shop.run(90)


@incident("stuck-handlers", "50 ms is usual")
def calls_never_return(shop):
    shop.seconds = lambda call: math.inf
    shop.run(2)


@incident("failing", "Every attempt fails", before=2)
def a_dependency_is_down(shop):
    shop.error = lambda call: ConnectionError("refused")


@incident("failing", "Every attempt fails", before=2)
def a_deploy_breaks_every_call(shop):
    shop.restart_workers()
    shop.error = lambda call: AttributeError("no attribute 'mail'")


@incident("failing", "Every attempt fails", before=20)
def every_call_times_out(shop):
    shop.seconds, shop.error = lambda call: 1, lambda call: TimeoutError()


@incident("failing", "Every attempt fails", before=0)
def all_four_messages_of_a_quiet_queue_fail(shop):
    shop.error = lambda call: ValueError("no such template")
    shop.send(4)


@incident("failing", "Every attempt fails", before=0.2, min_backoff="1h")
def a_quiet_queue_fails_with_a_long_backoff(shop):
    shop.per_second, shop.error = 0, lambda call: ConnectionError("refused")
    shop.send(4)


@incident("failing", "retries succeed", before=20)
def a_tenth_of_the_messages_fail_once(shop):
    shop.error = lambda call: ValueError() if call.n % 10 == 0 and call.attempt == 1 else None


@incident("failing", "retries succeed", before=0.5)
def a_tenth_of_a_quiet_queue_fails_once(shop):
    shop.error = lambda call: ValueError() if call.n % 10 == 0 and call.attempt == 1 else None
    shop.run(120)


@incident("failing", "retries succeed")
def half_of_the_attempts_fail_at_random(shop):
    shop.error = lambda call: KeyError("token") if shop.random.random() < 0.5 else None


@incident("failing", "cannot reach")
def the_endpoint_of_one_customer_is_down(shop):
    shop.error = lambda call: ConnectionError("refused") if call.n % 5 == 0 else None


@incident("failing", "in some workers", before=20)
def one_of_two_workers_fails_every_call(shop):
    shop.start_worker()
    shop.error = lambda call: KeyError("API_KEY") if int(call.worker.process[-1]) % 2 else None


@incident("poison", "messages themselves", never=[ADD_WORKERS, "pause"])
def a_tenth_of_the_messages_always_fail(shop):
    shop.error = lambda call: ValueError("no address") if call.n % 10 == 0 else None


@incident("poison", "messages themselves", never=[ADD_WORKERS, "pause"])
def one_message_among_many_always_fails(shop):
    culprit = shop.sent
    shop.error = lambda call: ValueError("no address") if call.n == culprit else None
    shop.run(5)  # Until its third attempt, it may be bad luck.


@incident("falling-behind", "for 3 in all", never=[REJECT], **FOUR_A_SECOND)
def traffic_grows_past_the_workers(shop):
    shop.per_second = 9
    shop.run(5)


@incident("falling-behind", "Add 1 worker", never=[REJECT], **FOUR_A_SECOND)
def traffic_is_just_above_what_the_workers_can_do(shop):
    shop.per_second = 4.2
    shop.send(100)
    shop.run(21)


@incident("falling-behind", "in all", never=[REJECT], priority="normal", **FOUR_A_SECOND)
def normal_priority_falls_behind_too(shop):
    shop.per_second, shop.priority = 9, lambda n: None if n % 4 else "low"
    shop.run(5)


@incident("falling-behind", "needs a core", never=[REJECT, "dependency"])
def calls_share_a_busy_core(shop):
    shop.per_second, shop.seconds, shop.cores_used = 45, lambda call: 0.5, 1
    shop.run(5)


@incident("falling-behind", "finer key", before=1, usual=0.25, key="to")
def one_key_has_all_the_messages(shop):
    shop.per_second, shop.key = 9, lambda n: "ann"
    shop.run(5)


@incident("no-consumers", "3 unacked in a worker that is gone", before=0)
def the_only_worker_is_killed_while_it_holds_every_message(shop):
    shop.seconds = lambda call: 60
    shop.send(3)
    shop.run(1)
    shop.kill(shop.workers[0])


@incident("no-consumers", "fell silent")
def the_only_worker_is_killed_between_messages(shop):
    shop.kill(shop.workers[0])
    shop.run(4)


@healthy()
def steady_traffic(shop): ...


@healthy(before=0)
def no_traffic(shop): ...


@healthy(**FOUR_A_SECOND)
def a_burst_that_drains(shop):
    shop.send(2_000)


@healthy(before=0, concurrency=2)
def a_burst_of_long_jobs(shop):
    shop.seconds = lambda call: 30
    shop.send(100)


@healthy(before=2, rate="5/s")
def a_rate_limit_works_off_a_backlog(shop):
    shop.starts_per_second = 5
    shop.send(3_000)


@healthy(before=0, rate="2/m")
def a_low_rate_limit_works_off_a_backlog(shop):
    shop.starts_per_second = 2 / 60
    shop.send(100)


@healthy(tenant="to", tenant_rate="5/s")
def a_tenant_sends_more_than_its_limit(shop):
    shop.starts_per_second = 5


@healthy(allowed=["paused"])
def a_paused_queue(shop):
    shop.pause()


@healthy()
def a_rolling_deploy(shop):
    shop.workers[0].is_stopping = True
    shop.start_worker(starting_for=8)


@healthy(before=0)
def a_deploy_waits_for_long_calls(shop):
    shop.seconds = lambda call: 25
    shop.send(5)
    shop.run(1)
    shop.workers[0].is_stopping = True
    shop.start_worker()


@healthy(before=2)
def messages_snooze_again_and_again(shop):
    shop.error = lambda call: Snooze(20) if shop.random.random() < 0.8 else None


@healthy(before=5, key="to")
def a_snoozed_message_holds_up_its_key(shop):
    first = shop.sent
    shop.key = lambda n: "ann"
    shop.error = lambda call: Snooze("1h") if call.n == first else None


@healthy(before=0, key="to", debounce="6m")
def debounced_messages_wait_and_replace_each_other(shop):
    shop.per_second, shop.key = 5, lambda n: f"page-{n // 10}"


@healthy(priority="normal", **FOUR_A_SECOND)
def low_priority_waits_behind_the_usual_traffic(shop):
    bulk = range(shop.sent, shop.sent + 1_000)
    shop.priority = lambda n: "low" if n in bulk else None
    shop.per_second = 3
    shop.send(len(bulk))


@healthy(before=0, batch_size=500)
def a_batch_gathers(shop):
    shop.per_second = 0.1
    shop.send(120)


@healthy(before=0, batch_size=500, key="to")
def events_wait_behind_their_key_while_a_batch_gathers(shop):
    shop.per_second, shop.key = 3, lambda n: f"account-{n % 5}"


@healthy()
def one_attempt_in_two_hundred_fails(shop):
    shop.error = lambda call: ConnectionError() if shop.random.random() < 0.005 else None


@healthy()
def some_calls_have_always_been_long(shop):
    shop.seconds = lambda call: 1 if shop.random.random() < 0.03 else 0.03


@healthy()
def an_outage_is_over(shop):
    shop.error = lambda call: ValueError("bad reply")
    shop.run(120)
    shop.error = lambda call: None
    shop.run(60)


@healthy(before=20)
def a_slowdown_is_over(shop):
    shop.seconds = lambda call: 1
    shop.run(120)
    shop.seconds = lambda call: 0.05
    shop.run(10)


@healthy()
def a_killed_worker_was_replaced(shop):
    shop.kill(shop.workers[0])
    shop.start_worker()


@pytest.fixture
def open_shop(tmp_path, monkeypatch):
    """Makes a shop whose one worker has had a minute of usual traffic."""
    opened = []

    def open_shop(before, usual=0.05, **options):
        opened.append(shop := Simulation(tmp_path, monkeypatch, **options))
        shop.per_second, shop.seconds = before, lambda call: usual
        shop.start_worker()
        shop.run(60)
        return shop

    yield open_shop
    for shop in opened:
        shop.close()


def ask_three_times(shop):
    yield "at the start", shop.ask()
    shop.run(600)
    yield "ten minutes in", shop.ask()
    shop.restart_workers()
    shop.run(1)
    yield "after a restart", shop.ask()


def alarms(findings):
    return [each for each in findings if each.severity != "note"]


def text_of(finding):
    return f"{finding.finding} {finding.evidence} {finding.remedy}"


@pytest.mark.parametrize(("stage", "check", "says", "never", "before", "options"), INCIDENTS)
def test_an_incident_is_named(open_shop, stage, check, says, never, before, options):
    shop = open_shop(before, **options)
    assert shop.ask() == []
    stage(shop)
    for moment, findings in ask_three_times(shop):
        found = [(each.severity, each.check) for each in alarms(findings)]
        assert found == [("problem", check)], (moment, findings)
        assert says in text_of(findings[0]), moment
        assert not re.search("|".join(never), " ".join(map(text_of, findings))), moment


@pytest.mark.parametrize(("stage", "allowed", "before", "options"), HEALTHY)
def test_a_healthy_situation_raises_no_alarm(open_shop, stage, allowed, before, options):
    shop = open_shop(before, **options)
    stage(shop)
    for moment, findings in ask_three_times(shop):
        assert [each.check for each in alarms(findings)] == list(allowed), (moment, findings)
        assert "problem" not in [each.severity for each in findings], moment


def test_a_burst_during_the_watch_is_no_rise(open_shop):
    shop = open_shop(**FOUR_A_SECOND)
    run = shop.run

    def run_with_a_burst(seconds):
        shop.send(5_000 * (seconds == 3))
        run(seconds)

    shop.run = run_with_a_burst
    assert shop.ask() == []


def test_a_rate_limit_that_is_too_low_for_good_becomes_a_problem(open_shop):
    shop = open_shop(2, rate="5/s")
    shop.per_second, shop.starts_per_second = 15, 5
    for severity, (_, [finding]) in zip(
        ["note", "problem", "problem"], ask_three_times(shop), strict=True
    ):
        assert (finding.severity, finding.check) == (severity, "falling-behind")
        assert "rate= of 5/s" in finding.finding


def test_low_priority_that_piles_up_for_good_becomes_a_warning(open_shop):
    shop = open_shop(priority="low", **FOUR_A_SECOND)
    shop.per_second, shop.priority = 9, lambda n: None if n % 9 else "high"
    for severity, (_, [finding]) in zip(
        ["note", "warning", "warning"], ask_three_times(shop), strict=True
    ):
        assert (finding.severity, finding.check) == (severity, "falling-behind")
        assert "low priority" in finding.finding


def test_the_messages_of_a_killed_worker_are_reported_until_their_lease_ends(open_shop):
    shop = open_shop(0, lease="15m")
    shop.seconds = lambda call: 3
    shop.send(3)
    shop.run(1)
    shop.kill(shop.workers[0])
    shop.start_worker()
    for moment, [finding] in ask_three_times(shop):
        assert finding.check == "worker-in-trouble", moment
        assert "3 unacked messages in no live worker. host:1 fell silent" in finding.evidence
    shop.run(300)
    assert shop.ask() == []


@pytest.mark.parametrize("seconds", [4, 6, 9, 12])
def test_a_killed_worker_is_named_whenever_the_broker_notices(open_shop, seconds):
    shop = open_shop(5)
    shop.kill(shop.workers[0])
    shop.run(seconds)
    assert [each.check for each in shop.ask()] == ["no-consumers"]


def test_workers_that_keep_dying_are_reported_until_one_lasts(open_shop):
    shop = open_shop(1)
    for _ in range(3):
        shop.kill(shop.workers[0])
        shop.run(2)
        shop.start_worker()
        shop.run(20)
    assert [each.finding for each in shop.ask()] == ["Workers of shop keep dying."]
    shop.run(300)
    assert shop.ask() == []


def test_a_slower_handler_becomes_usual_after_a_day(open_shop):
    shop = open_shop(5)
    shop.seconds = lambda call: 0.5
    for _ in range(2):
        shop.run(80)
        assert [(each.severity, each.check) for each in shop.ask()] == [
            ("warning", "slow-dependency")
        ]
        shop.now += 13 * 3_600
    shop.run(80)
    assert shop.ask() == []
