"""Huey: one thread, WAL with synchronous=FULL, no results."""

from huey import SqliteHuey

from benchmarks.runner import PAD, URL, on_handled

huey = SqliteHuey(filename=URL.removeprefix("sqlite:///"), results=False, fsync=True)


@huey.task(name="count")
def count(n, pad):
    on_handled(n)


def send_singly(numbers):
    for n in numbers:
        count(n, PAD)


send_in_bulk = send_singly  # It has no other way.


def drain():
    huey.create_consumer(workers=1, periodic=False, initial_delay=0.01, max_delay=0.01).run()
