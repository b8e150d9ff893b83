import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from postroad.backends import create_broker
from postroad.core.text import span
from postroad.core.urls import BrokerURL
from tests.support.processes import ROOT

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
RUNNABLE = ["tutorial", "celery", "results", "workflows", "admin"]


def blocks(page):
    return re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize(
    "page",
    ["README.md", *(f"docs/{name}.md" for name in RUNNABLE)],
)
def test_following_it_prints_what_it_says(page, tmp_path):
    """A Python block names its file in its first line. In output, `...` stands for any text."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    place = {"cwd": tmp_path, "env": os.environ | {"PATH": path, "COLUMNS": "200"}}
    commands = 0
    for language, text in blocks(ROOT / page):
        if language == "python":
            (tmp_path / text.split()[1]).write_text(text)
        elif language == "console":
            for command, _, shown in (step.partition("\n") for step in text.split("$ ")[1:]):
                done = subprocess.run(command, shell=True, capture_output=True, text=True, **place)
                assert done.returncode == 0, done.stderr
                pattern = re.escape(shown.strip()).replace(r"\.\.\.", ".*")
                printed = "\n".join(map(str.rstrip, done.stdout.strip().splitlines()))
                assert re.fullmatch(pattern, printed, re.DOTALL), printed
                commands += 1
    assert commands >= 2


def test_every_link_leads_somewhere():
    broken = []
    for page in PAGES:
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / name if name else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {name}#{anchor}")
    assert broken == []


def brokers_table():
    urls = {
        "SQLite": "sqlite:///unused.db",
        "PostgreSQL": "postgresql://127.0.0.1/unused",
        "RabbitMQ": "amqp://127.0.0.1",
        "Redis": "redis://127.0.0.1",
        "Kafka": "kafka://127.0.0.1:1",
        "SQS": "sqs://us-east-1",
    }
    brokers = [create_broker(BrokerURL(url)) for url in urls.values()]  # None connects.

    def limit(seconds):
        return "no limit" if seconds is None else span(seconds)

    rows = {
        "Several machines": lambda b: "yes" if b.features.remote else "no",
        "Largest body": lambda b: f"{b.features.max_body_bytes // 2**10:,} KiB",
        "Kept while it waits (1)": lambda b: limit(b.features.expiry),
        "An event waits past its `retention` (1)": lambda b: (
            "yes" if b.features.copies_events else "no"
        ),
        "Held by a worker (3)": lambda b: limit(b.features.max_hold),
        "A failing key holds back (4)": lambda b: (
            "at worst its partition" if b.features.partitioned else "itself"
        ),
        "A keyed retry waits in (6)": lambda b: (
            "the worker" if b.features.partitioned else "the broker"
        ),
        "`once`, `rate`, `cron` (7)": lambda b: "yes" if b.store else "with a store",
        "`transaction` (7, 8)": lambda b: "yes" if b.store and b.store.outbox else "with a store",
        "Replay (9)": lambda b: "yes" if b.features.replay else "no",
        "[Tenants](tenants.md) take turns": lambda b: (
            "exactly" if b.features.tenant_turns else "roughly, for tasks with no key"
        ),
        "Limits for each tenant": lambda b: "yes" if b.store else "with a store",
        "`peek`": lambda b: "yes" if b.features.peek else "no",
        "Tested against": lambda b: b.features.stand_in or "itself",
    }
    lines = [["(Guarantee)", *urls], ["---"] * (len(urls) + 1)]
    lines += ([name, *map(cell, brokers)] for name, cell in rows.items())
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def test_the_table_of_brokers_is_what_they_declare():
    assert brokers_table() in (ROOT / "docs/brokers.md").read_text(), brokers_table()
