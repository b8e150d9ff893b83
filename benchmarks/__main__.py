"""Measures Postroad on real brokers. See docs/benchmarks.md."""

import argparse
import sys
from pathlib import Path

from benchmarks import batches, chart, comparisons, lookups, scheduling, stress, tenants, workflows
from benchmarks.kafka_server import KafkaServer
from tests.support.rigs import start_server

SUITES = [comparisons.peers, comparisons.latency, comparisons.stages]
SUITES += [comparisons.features, comparisons.priorities]
SUITES += [comparisons.isolation, comparisons.release, workflows.workflows]
SUITES += [scheduling.debounce, scheduling.schedules, tenants.tenants, lookups.lookups]
SUITES += [batches.batches, stress.start]
SUITES += [stress.idle, stress.memory, stress.fairness, stress.backlogs, stress.tuning]


def main():
    names = [suite.__name__ for suite in SUITES]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backends", nargs="*", default=list(comparisons.PEERS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("--chart", type=Path, help="Draw the drain rates in this SVG file.")
    group = parser.add_argument_group("the workflows suite")
    for flag, choices in (
        ("--rows", workflows.ROWS),
        ("--implementations", workflows.IMPLEMENTATIONS),
    ):
        group.add_argument(flag, nargs="+", choices=list(choices), default=list(choices))
    parser.add_argument("--scale", type=float, default=1, help="Scale workflows and tenants.")
    arguments = parser.parse_args()
    selection = {name: getattr(arguments, name) for name in ("rows", "implementations", "scale")}
    if unknown := set(arguments.backends) - set(comparisons.PEERS):
        parser.error(
            f"there is no benchmark for {unknown.pop()}. Choose from {list(comparisons.PEERS)}."
        )
    sys.stdout.reconfigure(line_buffering=True)
    for backend in arguments.backends:
        server = KafkaServer() if backend == "kafka" else start_server(backend)
        try:
            if backend == "kafka":
                comparisons.warm_up_kafka(server)
            for suite in (suite for suite in SUITES if suite.__name__ in arguments.only):
                options = selection if suite is workflows.workflows else {}
                options |= {"scale": arguments.scale} if suite is tenants.tenants else {}
                for line in suite(backend, server, arguments.rounds, **options):
                    print(f"{backend} {suite.__name__}: {line}")
        finally:
            server.stop()
    if arguments.chart and comparisons.drain_rates:
        arguments.chart.write_text(chart.draw(comparisons.drain_rates))


main()
