"""Celery on Redis or RabbitMQ: the prefork pool, late acks, a deep prefetch, and no results."""

from celery import Celery

from benchmarks.runner import PAD, SETTINGS, URL, on_handled

app = Celery("bench", broker=URL)
app.conf.update(
    task_acks_late=True,
    task_ignore_result=True,
    task_default_queue_type="quorum",
    broker_transport_options={"confirm_publish": True},
    worker_prefetch_multiplier=250,
    worker_enable_remote_control=False,
)


@app.task(name="count")
def count(n: int, pad: str) -> None:
    on_handled(n)


def send_in_bulk(numbers):
    with app.producer_or_acquire() as producer:
        for n in numbers:
            count.apply_async((n, PAD), producer=producer)


def drain():
    quiet = ["--loglevel=ERROR", "--without-gossip", "--without-mingle", "--without-heartbeat"]
    concurrency = SETTINGS["options"]["concurrency"]
    app.worker_main(["worker", "--pool=prefork", f"--concurrency={concurrency}", *quiet])
