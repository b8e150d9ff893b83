"""Snoozed, expired and replaced messages show as what they are, and never as failures."""

import logging

import pytest

from postroad import Snooze
from tests.admin.shop import Shop
from tests.admin.test_results_reports import counted_outcomes, outcomes

pytestmark = pytest.mark.on("sqlite")


@pytest.mark.parametrize("keep_result", [False, True])
def test_snoozed_expired_and_replaced_show_as_what_they_are(site, caplog, keep_result):
    shop = Shop(site)

    @shop.app.task("hook.call", keep_result=keep_result)
    def wait() -> None:
        raise Snooze("1h")

    @shop.app.task("page.index", debounce="1h", keep_result=keep_result)
    def index() -> None:
        pass

    expired, snoozed = wait.using(expires=0.001).enqueue(), wait.enqueue()
    replaced, delayed = index.enqueue(), index.enqueue()
    shop.work_until(lambda: counted_outcomes(shop) == {"snoozed": 2, "expired": 1, "replaced": 1})
    assert outcomes(shop, snoozed) == ("snoozed", ["snoozed"])
    assert outcomes(shop, expired) == ("expired", ["expired"])
    assert outcomes(shop, replaced) == ("replaced", ["replaced"])
    assert outcomes(shop, delayed) == ("snoozed", [])
    assert shop.json("doctor", "--window=0.1s") == []
    # Other lines may tell of a busy machine, or come from the apps of earlier tests.
    lines = [each for each in caplog.records if hasattr(each, "message_id")]
    assert [each for each in lines if each.levelno >= logging.WARNING] == []
