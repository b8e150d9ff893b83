import pytest

from postroad import use_tid


@pytest.mark.smoke
def test_what_a_handler_sends_inherits_the_tid_and_names_its_parent(site, kind):
    site.deploy(kind=kind, groups={"a": {}})
    with use_tid("request-7"):
        receipt = site.work.enqueue(1, script=["fail:1", "publish:enqueue"])
    other = site.work.enqueue(10)
    site.worker()
    site.wait_done([1, 2, 3, 10])
    task, event, next_task, unrelated = (site.runs(n=n, ok=True)[0] for n in (1, 2, 3, 10))
    assert receipt.tid == task.tid == event.tid == next_task.tid == "request-7"
    assert (task.parent_id, event.parent_id, next_task.parent_id) == (None, receipt.id, event.id)
    assert unrelated.tid == other.tid != "request-7"


def test_a_tid_field_in_a_bare_body_is_the_tid(site):
    site.json("enqueue", "shop.work", '{"n": 1, "tid": "from-elsewhere"}')
    site.burst()
    assert site.runs()[0].tid == "from-elsewhere"


def test_log_lines_name_the_queue_id_tid_and_attempt(site):
    receipt = site.work.enqueue(1, script=["fail:1"])
    worker = site.burst()
    assert f"[queue=shop.work id={receipt.id} tid={receipt.tid} attempt=1]" in worker.log
