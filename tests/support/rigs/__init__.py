"""Real brokers for tests and benchmarks, one module per backend.

Each has a `Server`: creating it starts a private one on loopback, `rig(folder)` is a context
manager that yields a fresh `Rig` (several can be open at once), and `stop()` leaves nothing behind.
"""

from importlib import import_module
from pkgutil import iter_modules

BACKENDS = [module.name for module in iter_modules(__path__)]
STAND_INS = ["sqs"]
"""The backends that are tested against an imitation of their service."""
REAL_SERVERS = [name for name in BACKENDS if name not in ("sqlite", *STAND_INS)]
SMOKE_SERVERS = [name for name in REAL_SERVERS if name != "kafka"]
"""Those that `make test` starts. It could not also test Kafka within its five minutes."""


def start_server(backend):
    return import_module(f"{__name__}.{backend}").Server()
