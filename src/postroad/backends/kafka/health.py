"""The health checks that `postroad doctor` runs on the settings of Postroad's topics."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from postroad.backends.kafka.catalog import KafkaCatalog
from postroad.backends.kafka.cluster import Cluster, Replicas
from postroad.backends.kafka.layout import FEW_DELAY_TIERS, TopicSpec
from postroad.core.text import counted
from postroad.ports.broker import Finding, Severity

_MAX_TOPICS_SHOWN = 5


class _TopicCheck(NamedTuple):
    severity: Severity
    finding: str
    remedy: str


_CHECKS = {
    "kafka-missing-topic": _TopicCheck(
        "problem",
        "A topic has been deleted, with all that it held.",
        "The next worker or sender to start creates it again, where that is allowed.",
    ),
    "kafka-unclean-election": _TopicCheck(
        "problem",
        "A replica that is behind can become the leader, which loses confirmed messages.",
        "Set unclean.leader.election.enable=false.",
    ),
    "kafka-compacted": _TopicCheck(
        "problem",
        "Compaction deletes all but the last message of a key, handled or not.",
        "Set cleanup.policy=delete.",
    ),
    "kafka-catalog-expires": _TopicCheck(
        "problem",
        "The catalog can expire. Queues would be forgotten, and purged messages would return.",
        "Set retention.ms=-1 and retention.bytes=-1 on it.",
    ),
    "kafka-one-replica": _TopicCheck(
        "warning",
        "Messages have one copy, and Kafka confirms them before they are on its disk.",
        "Reassign these to 3 replicas, and set topic.replication.factor=3 in the URL for new ones.",
    ),
    "kafka-min-insync": _TopicCheck(
        "warning",
        "A send can be confirmed when only one replica has it.",
        "Set min.insync.replicas=2 on these, and topic.min.insync.replicas=2 in the URL.",
    ),
    "kafka-short-retention": _TopicCheck(
        "warning",
        "Messages can be dropped sooner than was declared, handled or not.",
        "Raise retention.ms, and set retention.bytes=-1.",
    ),
    "kafka-partitions": _TopicCheck(
        "warning",
        "A topic has other partitions than Postroad would give it, and is used as it is.",
        "Create it anew while it is empty. docs/kafka.md says what each topic's number decides.",
    ),
    "kafka-added-partitions": _TopicCheck(
        "warning",
        "Partitions were added to a topic. Postroad keeps each key where it was, but other"
        " producers now put it elsewhere, which breaks its order.",
        "Drain its queues, stop the senders, and deploy with `partitions=` at the new number.",
    ),
    "kafka-settings-hidden": _TopicCheck(
        "note",
        "The cluster does not show the settings of topics, so they were not checked.",
        "Give the user DescribeConfigs on them.",
    ),
}


async def check_topics(cluster: Cluster, catalog: KafkaCatalog) -> list[Finding]:
    """Return one finding per kind of fault, since a cluster's defaults affect all topics alike."""
    evidence: dict[str, list[str]] = {check: [] for check in _CHECKS}
    leads = [cluster.layout.lead(queue) for queue in catalog.queues.values() if queue.ordered]
    leads += [cluster.layout.lead(event) for event in catalog.events.values() if event.key]
    keyed = {topic: catalog.key_partitions.get(topic) for topic in leads}
    for topic in await _expected_topics(cluster, catalog):
        if replicas := await cluster.replicas(topic.name, fresh=True):
            faults = list(_faults(topic, replicas, await cluster.config("topic", topic.name)))
            with_keys = keyed.get(topic.name) or len(replicas)
            faults += _partition_faults(topic, len(replicas), with_keys)
        else:
            faults = [("kafka-missing-topic", "does not exist")]
        for check, fact in faults:
            evidence[check].append(f"{topic.name} {fact}")
    return [
        Finding(severity, check, finding, _summarise(evidence[check]), remedy)
        for check, (severity, finding, remedy) in _CHECKS.items()
        if evidence[check]
    ]


async def _expected_topics(cluster: Cluster, catalog: KafkaCatalog) -> list[TopicSpec]:
    layout = cluster.layout
    topics = [layout.log(event) for event in catalog.events.values()]
    for queue in catalog.queues.values():
        logged = queue.events and await cluster.replicas(layout.topics(queue).lead)
        topics += layout.owned_by(queue, len(logged) or queue.partitions)
    return list({each.name: each for each in [layout.catalog, *topics]}.values()) if topics else []


def _partition_faults(topic: TopicSpec, existing: int, with_keys: int) -> Iterator[tuple[str, str]]:
    """`existing` counts the topic's partitions, and `with_keys` those that Postroad's keys use."""
    has = f"has {counted(existing, 'partition')}"
    # A delay topic only needs enough tiers, and a topic that needs one partition ignores the rest.
    is_delay = topic.name.endswith("..delay")
    is_enough = existing >= FEW_DELAY_TIERS if is_delay else topic.partitions == 1
    if with_keys < existing:
        yield "kafka-added-partitions", f"{has}, and its keys use {with_keys}"
    elif existing != topic.partitions and not is_enough:
        yield "kafka-partitions", f"{has}, not {topic.partitions}"


def _faults(
    topic: TopicSpec, replicas: Replicas, config: Mapping[str, str] | None
) -> Iterator[tuple[str, str]]:
    """Yield the name of each check that the topic fails, with the evidence."""
    if min(replicas) < 2:
        yield "kafka-one-replica", "has a replication factor of 1"
    if config is None:
        yield "kafka-settings-hidden", "could not be described"
        return
    if min(replicas) > 1 and config.get("min.insync.replicas") == "1":
        yield "kafka-min-insync", "has min.insync.replicas=1"
    if config.get("unclean.leader.election.enable") == "true":
        yield "kafka-unclean-election", "has unclean.leader.election.enable=true"
    if "compact" in (policy := config.get("cleanup.policy") or ""):
        yield "kafka-compacted", f"has cleanup.policy={policy}"
    expiry = "kafka-catalog-expires" if topic.retention is None else "kafka-short-retention"
    kept_ms = int(config.get("retention.ms") or -1)
    if kept_ms >= 0 and (topic.retention is None or kept_ms < topic.retention_ms):
        yield expiry, f"has retention.ms={kept_ms}"
    if (kept_bytes := int(config.get("retention.bytes") or -1)) >= 0:
        yield expiry, f"has retention.bytes={kept_bytes}"


def _summarise(facts: list[str]) -> str:
    more = (
        f"; and {len(facts) - _MAX_TOPICS_SHOWN:,} more" if len(facts) > _MAX_TOPICS_SHOWN else ""
    )
    return f"The topic {'; '.join(facts[:_MAX_TOPICS_SHOWN])}{more}."
