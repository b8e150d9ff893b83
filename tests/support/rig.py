from abc import ABC, abstractmethod
from contextlib import nullcontext
from types import MappingProxyType

from postroad.backends import create_broker
from postroad.core.errors import QueueFull
from postroad.core.urls import BrokerURL


class Rig(ABC):
    """One test's own namespace on a broker, and the faults that the test can inject there.

    The namespace is a file, a database, a virtual host or a prefix, as the broker allows.
    """

    url: str

    proxy = None
    """For a remote broker: a `Proxy` in front of it."""

    proxied_url: str
    """For a remote broker: the URL of the same namespace, through `proxy`."""

    stand_in_limits = MappingProxyType({})
    """For a stand-in: globs on test ids, each with what the stand-in lacks for those tests."""

    unknown_stats = ()
    """The fields of `postroad queues` that the broker's page in docs/ lists as unknown."""

    refusals = (QueueFull, TimeoutError)
    """What a send may raise in `refusing_writes`."""

    @property
    def features(self):
        return create_broker(BrokerURL(self.url)).features

    @abstractmethod
    def refusing_writes(self):
        """A block in which the broker stores no new message or dead letter."""

    def crashed(self):
        """For a remote broker: a block that starts with its SIGKILL and ends with its restart."""
        raise NotImplementedError

    def ensure_recovered(self):  # noqa: B027
        """After `crashed`: do what an operator would if the broker came back only in part."""

    def prepare_delays(self):  # noqa: B027
        """Create what a first delay of up to 30 s would, which can take a broker seconds."""

    def safe_to_freeze(self):
        """A block in which no worker holds a lock that would freeze the others with it."""
        return nullcontext()
