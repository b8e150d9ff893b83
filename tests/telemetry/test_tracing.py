import json
import sys

import pytest

from postroad import use_tid
from tests.support.processes import POSTROAD

TRACED = """
import os
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider, export
from tests.support.scenario import *

provider = TracerProvider()
spans = open(scenario.folder / "spans.jsonl", "a")
exporter = export.ConsoleSpanExporter(out=spans, formatter=lambda s: s.to_json(indent=None) + "\\n")
provider.add_span_processor(export.SimpleSpanProcessor(exporter))
trace.set_tracer_provider(provider)
if __name__ == "__main__":
    with trace.get_tracer("web").start_as_current_span("request"):
        scenario.work.enqueue(1, script=["snooze:0", "fail:1", "publish"])
"""


def test_spans_join_across_processes(site, tmp_path):
    site.deploy(groups={"audit": {}})
    (tmp_path / "traced.py").write_text(TRACED)
    env = {"PYTHONPATH": f"{tmp_path}:."}
    assert site.spawn([sys.executable, tmp_path / "traced.py"], env=env).wait() == 0
    assert site.spawn([*POSTROAD, "worker", "traced:app", "--burst"], env=env).wait() == 0

    spans = list(map(json.loads, (tmp_path / "spans.jsonl").read_text().splitlines()))
    names = {span["context"]["span_id"]: span["name"] for span in spans}
    assert len({span["context"]["trace_id"] for span in spans}) == 1
    assert sorted((s["name"], s["kind"], names.get(s["parent_id"], "")) for s in spans) == [
        ("process shop.audit", "SpanKind.CONSUMER", "send thing.changed"),
        ("process shop.work", "SpanKind.CONSUMER", "send shop.work"),
        ("process shop.work", "SpanKind.CONSUMER", "send shop.work"),
        ("process shop.work", "SpanKind.CONSUMER", "send shop.work"),
        ("request", "SpanKind.INTERNAL", ""),
        ("send shop.work", "SpanKind.PRODUCER", "request"),
        ("send thing.changed", "SpanKind.PRODUCER", "process shop.work"),
    ]
    [failed] = [span["attributes"] for span in spans if span["status"]["status_code"] == "ERROR"]
    assert failed["error.type"] == "ValueError"
    assert failed["messaging.message.id"] == site.runs(n=1)[0].id


@pytest.mark.on("sqlite")
def test_opentelemetry_is_not_even_imported_unless_the_user_does(site):
    script = site.script("import sys; scenario.work.enqueue(1); print(*sys.modules)")
    assert script.wait() == 0
    assert "postroad.telemetry.tracing" in script.log
    assert "opentelemetry" not in script.log


@pytest.mark.on("sqlite")
def test_json_logs_are_one_object_a_line(site):
    with use_tid("t-1"):
        receipt = site.work.enqueue(1, script=["reject:two\nlines \x1b[2J"])
    worker = site.worker("--burst", "--log-format=json", wait=False)
    assert worker.wait() == 0
    [error] = [
        line for line in map(json.loads, worker.log.splitlines()) if line["level"] == "ERROR"
    ]
    assert (error["tid"], error["message_id"], error["queue"]) == ("t-1", receipt.id, "shop.work")
    assert "\x1b" not in worker.log
