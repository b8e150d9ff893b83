"""Checks of a server's INFO output, for the warnings at start-up and for `postroad doctor`."""

from collections.abc import Iterator

from postroad.core.urls import BrokerURL
from postroad.ports.broker import Finding

_NEARLY_FULL = 0.9


def check_health(url: BrokerURL, info: dict[str, str]) -> Iterator[Finding]:
    if not info:
        yield Finding(
            "note",
            "unchecked-settings",
            "The server's settings cannot be checked.",
            f"{url} forbids INFO.",
            "Check yourself that AOF is on and nothing is evicted.",
        )
    if info.get("aof_enabled") == "0":
        yield Finding(
            "problem",
            "unsafe-setting",
            "Redis keeps no log of its writes.",
            f"{url} has AOF off, so a restart loses accepted messages.",
            "Set appendonly yes.",
        )
    if (policy := info.get("maxmemory_policy", "")).startswith("allkeys"):
        yield Finding(
            "problem",
            "unsafe-setting",
            "Redis may evict queues.",
            f"{url} has maxmemory-policy {policy}, so it deletes whole queues when it is full.",
            "Set maxmemory-policy noeviction.",
        )
    used, limit = int(info.get("used_memory", 0)), int(info.get("maxmemory", 0))
    if limit and used > _NEARLY_FULL * limit:
        yield Finding(
            "problem",
            "broker-full",
            "Redis is out of memory, or nearly, and then refuses sends.",
            f"{url} uses {used / 2**20:,.0f} MiB of its maxmemory of {limit / 2**20:,.0f} MiB.",
            "Raise maxmemory, drain the deepest queues, or shorten the events' retention.",
        )


def check_failover(url: BrokerURL, info: dict[str, str]) -> Iterator[Finding]:
    """Report a server that has replicas. Call this only if sends do not wait for them."""
    if replicas := int(info.get("connected_slaves", 0)):
        remedy = f"Add ?replicas={replicas} to the URL, or ?replicas=0 to accept the risk."
        if url.variant == "sentinel":
            remedy = "Grant the Sentinels' user +sentinel|master and +sentinel|replicas."
        yield Finding(
            "problem",
            "unsafe-setting",
            "A failover can lose the latest sends.",
            f"{url} has replicas, but a send does not wait for them, so a failover can lose it.",
            remedy,
        )
