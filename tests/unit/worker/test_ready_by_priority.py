from types import SimpleNamespace

from postroad.core.priorities import PRIORITY
from postroad.worker.ready_by_priority import ReadyByPriority


def job_of(level):
    envelope = SimpleNamespace(headers={PRIORITY: level})
    return SimpleNamespace(level=level, delivery=SimpleNamespace(envelope=envelope))


def test_lower_levels_get_their_turns_while_high_jobs_keep_arriving():
    ready, started = ReadyByPriority("normal"), []
    ready.extend(map(job_of, ["low", "normal"] * 3))
    for _ in range(50):
        ready.extend([job_of("high")])
        started.append(ready.popleft().level)
    turns = [(turn, level) for turn, level in enumerate(started, 1) if level != "high"]
    assert turns == [(20, "low"), (21, "normal"), (40, "low"), (41, "normal")]
