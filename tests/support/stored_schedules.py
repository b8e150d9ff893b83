"""Looking at a task's stored schedules, and making them due without waiting."""

from msgspec.structs import replace

from postroad.client import schedules
from postroad.runtime import io_thread


def saved(task):
    """The task's schedules, by name."""
    store = task._registry.producer().schedules
    return {each.name: each for each in io_thread.run(store.read(_names(task))) if each}


def set_back(task, seconds):
    """Make it look as if the task's schedules had been saved this much earlier."""

    def change(schedule, now):
        return replace(schedule, next_tick=schedule.next_tick - seconds)

    store = task._registry.producer().schedules
    io_thread.run(store.update((name, change) for name in _names(task)))


def _names(task):
    records = task._registry.producer().schedules.records
    return io_thread.run(records.names(schedules.listing_of(task._handler.spec.name), "", 1_000))
