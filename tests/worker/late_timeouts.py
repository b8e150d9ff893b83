"""Timeouts that wait until a call is where the test wants it, however slow the machine is."""

from postroad.worker.stalls import StallMonitor


def install(scenario, programs):
    """In a worker: time out only a first attempt, and only once it has started its programs."""
    is_late = StallMonitor.is_late

    def has_started_them(job):
        records = scenario._read("program") if (scenario.folder / "runs.jsonl").exists() else []
        return sum(each["id"] == job.delivery.envelope.id for each in records) >= programs

    StallMonitor.is_late = lambda self, job, *times: (
        job.delivery.attempt == 1 and has_started_them(job) and is_late(self, job, *times)
    )


def burst(site, *flags, programs):
    """Like `site.burst`, with such timeouts."""
    code = f"from tests.worker import late_timeouts\nlate_timeouts.install(scenario, {programs})"
    worker = site.extended_worker(code, "--burst", *flags)
    assert worker.wait() == 0
    return worker
