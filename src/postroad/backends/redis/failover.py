"""Keeping confirmed writes safe in a planned Sentinel failover.

`SENTINEL FAILOVER` promotes a replica without telling the primary, which takes writes for some ten
seconds more and then drops them. The only sign on the primary is that the replica stops
acknowledging them.
"""

from postroad.backends.redis.sentinels import Sentinels
from postroad.backends.redis.settings import Address
from postroad.core.errors import Unavailable
from postroad.core.urls import BrokerURL

_FIRST_WAIT_MS = 2_500
"""Long enough for the news of a promotion to reach the Sentinels that took no part in it."""
_LATER_WAIT_MS = 50


class FailoverGuard:
    """Confirms a write once every replica has it, or the Sentinels have ruled out a failover."""

    def __init__(self, url: BrokerURL, sentinels: Sentinels, timeout: float) -> None:
        self._url = url
        self._sentinels = sentinels
        self._timeout = timeout
        self._replicas = 0
        self._is_replica_missing = False

    def before_write(self) -> tuple[str, int, int]:
        """The command to send after the write. Its reply goes to `after_write`."""
        view = self._sentinels.view
        if view.is_failing_over:
            raise self._failover_error()
        self._replicas = view.replicas
        if self._is_replica_missing:  # A replica that has died must not hold up every write.
            return "WAIT", view.connected_replicas, _LATER_WAIT_MS
        return "WAIT", view.replicas, _FIRST_WAIT_MS

    async def after_write(self, server: Address, acknowledged: int) -> None:
        """Raise `Unavailable` if a failover may drop what was written to this server."""
        if acknowledged < self._replicas:
            view = await self._sentinels.refresh(self._timeout)
            if view.is_failing_over or view.primary != server:
                raise self._failover_error()
        self._is_replica_missing = acknowledged < self._replicas

    def _failover_error(self) -> Unavailable:
        return Unavailable(f"{self._url} is failing over to another server.")
