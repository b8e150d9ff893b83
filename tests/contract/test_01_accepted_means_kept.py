import sys
import time

import pytest

from tests.support.waiting import until

SEND_FOR_EVER = """
for n in range(1_000_000):
    scenario.work.enqueue(n)
    print(n)
"""


def accepted(sender):
    return [int(line) for line in sender.log.split("\n")[:-1] if line.isdigit()]


def test_what_a_killed_sender_had_sent_is_delivered(site):
    sender = site.script(SEND_FOR_EVER)
    until(lambda: len(accepted(sender)) >= 100)
    sender.kill()
    site.burst()
    assert set(accepted(sender)) <= set(site.done())


def test_a_batch_is_stored_by_its_exit(site):
    sender = site.script("""
with scenario.app.batch():
    for n in range(3_000):
        scenario.work.enqueue(n)
os.kill(os.getpid(), signal.SIGKILL)
""")
    sender.wait()
    site.burst()
    assert sorted(site.done()) == list(range(3_000))


def test_a_task_waits_for_the_deploy_that_knows_it(site):
    site.deploy(groups={"old": {}})
    site.work.enqueue(1)
    site.burst("--only", "shop.old")
    assert site.runs() == []
    site.burst()
    assert site.done() == [1]


def test_sends_that_the_broker_refuses_raise_and_the_rest_are_kept(site, rig):
    site.deploy(send_timeout=0.5)
    work, returned = site.work, []

    def send(numbers):
        for n in numbers:
            try:
                work.enqueue(n)
                returned.append(n)
            except rig.refusals:
                pass

    until(lambda: send([-1]) or returned)
    send(range(250))
    with rig.refusing_writes():
        send(range(250, 253))
        with pytest.raises(rig.refusals), site.app.batch():
            site.work.enqueue(253)
    assert not {250, 251, 252} & set(returned)
    until(lambda: send([254]) or 254 in returned)
    send(range(255, 500))
    site.burst()
    assert set(returned) <= set(site.done())


def test_a_fork_and_its_parent_both_go_on_sending(site):
    sender = site.script("""
scenario.work.enqueue(0)
children = [os.fork()]
if children[0]:
    scenario.work.enqueue(1)
    os.waitpid(children[0], 0)
    scenario.work.enqueue(2)
else:
    scenario.work.enqueue(3)
""")
    assert sender.wait() == 0
    site.burst()
    assert sorted(site.done()) == [0, 1, 2, 3]
    assert len({run.id for run in site.runs()}) == 4


def test_a_send_made_while_python_exits_is_kept(site):
    code = "import atexit; atexit.register(scenario.work.enqueue, 2); scenario.work.enqueue(1)"
    assert site.script(code).wait() == 0
    site.burst()
    assert sorted(site.done()) == [1, 2]


@pytest.mark.on("sqlite", "redis")
def test_a_thread_that_outlives_the_main_one_can_make_the_first_send(site):
    code = f"""
import threading
from postroad import App

work = App("shop", broker={site.rig.url!r}).task("work")(lambda n: None)
threading.Thread(target=lambda: (threading.main_thread().join(), work.enqueue(1))).start()
"""
    assert site.spawn([sys.executable, "-c", code]).wait() == 0
    site.burst()
    assert site.done() == [1]


@pytest.mark.needs(remote=True)
@pytest.mark.smoke
def test_sends_survive_a_kill_of_the_broker_right_after_them(site, rig):
    with site.app.batch():
        for n in range(300):
            site.work.enqueue(n)
    with rig.crashed():
        pass
    site.burst()
    assert set(site.done()) == set(range(300))


@pytest.mark.needs(remote=True)
def test_a_send_to_a_broker_that_is_down_raises_after_the_timeout(site, rig):
    site.deploy(url=rig.proxied_url, send_timeout=1)
    rig.proxy.black_hole(new_ones_too=True)
    started = time.monotonic()
    with pytest.raises(TimeoutError, match="may still have been stored"):
        site.work.enqueue(1)
    assert time.monotonic() - started >= 1
