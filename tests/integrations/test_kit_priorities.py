import pytest

from postroad import Reject
from postroad.core.errors import ConfigError


@pytest.fixture
def seen():
    return []


@pytest.fixture
def mail(app, seen):
    @app.task("mail", priority="low", concurrency=1, prefetch=1, expires="2h", keep_result=True)
    def mail(to: str) -> None:
        seen.append(to)
        if to == "nobody":
            raise Reject("no such address")

    return mail


def test_the_levels_run_in_order_and_are_one_queue(postroad_kit, mail, seen):
    mail.enqueue("bulk")
    mail.using(priority="normal").enqueue("nobody")
    mail.using(priority="high").using(id="first").enqueue("urgent")
    payloads = [{"to": to} for to in ("bulk", "nobody", "urgent")]
    assert postroad_kit.sent(mail) == postroad_kit.sent("shop.mail") == payloads
    postroad_kit.drain()
    assert seen == ["urgent", "nobody", "bulk"]
    assert [letter.queue for letter in postroad_kit.dead()] == ["shop.mail"]


def test_skipped_time_counts_for_each_level(postroad_kit, mail, seen):
    mail.using(priority="high", delay="3h").enqueue("later")
    mail.using(delay="1h").enqueue("sooner")
    postroad_kit.drain(skip="90m")
    assert seen == ["sooner"]
    postroad_kit.drain(twice=True)
    assert set(seen) == {"sooner", "later"}


def test_a_step_has_its_level(postroad_kit, app, mail, seen):
    @app.workflow
    def notify() -> None:
        steps = [mail.enqueue("bulk"), mail.using(priority="high").enqueue("urgent")]
        for step in steps:
            step.result()

    notify.enqueue()
    postroad_kit.drain()
    sent = postroad_kit._environment.broker.sent
    assert {"shop.mail:low", "shop.mail:high"} <= {each.destination.name for each in sent}
    assert sorted(seen) == ["bulk", "urgent"]


def test_a_level_is_refused_if_it_is_unknown_or_the_task_has_none(app, mail):
    @app.task
    def plain() -> None: ...

    with pytest.raises(ConfigError, match=r'@app.task\(priority="normal"\)'):
        plain.using(priority="high")
    for wrong in ("High", 9):
        with pytest.raises(ConfigError, match=f"(?=.*{wrong})(?=.*high.*normal.*low)"):
            mail.using(priority=wrong)
