"""Fixtures for all tests, and the rules for which test runs on which broker, and when."""

import logging
import os
import signal
import zlib
from fnmatch import fnmatchcase
from importlib import import_module

import pytest
from hypothesis import settings

from postroad import App
from postroad.telemetry import history
from tests.support.rigs import BACKENDS, REAL_SERVERS, SMOKE_SERVERS, STAND_INS, start_server
from tests.support.site import Site
from tests.support.waiting import TIMEOUT

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# A shell's background job ignores Ctrl-C, and so would every process that a test starts.
signal.signal(signal.SIGINT, signal.default_int_handler)

for variable in [name for name in os.environ if name.startswith("POSTROAD_")]:
    if not variable.startswith("POSTROAD_TEST_"):
        del os.environ[variable]  # A developer's own broker is not ours to test on.


def pytest_generate_tests(metafunc):
    """A test with a `rig` runs on every backend, or on those that `@pytest.mark.on` names."""
    if "backend" in metafunc.fixturenames:
        marker = metafunc.definition.get_closest_marker("on")
        names = marker.args if marker else BACKENDS
        metafunc.parametrize("backend", names)


@pytest.hookimpl(tryfirst=True)  # Both `-m` and xdist read the marks that this adds.
def pytest_collection_modifyitems(items):
    items[:] = [item for item in items if not _is_redundant(item)]
    for item in items:
        backend = _parameters(item).get("backend")
        if backend in STAND_INS:
            item.add_marker("stand_in")
        if backend in REAL_SERVERS:
            item.add_marker("real_server")
        if _is_quick(item):
            item.add_marker("quick")
        if group := _server_group(item):
            item.add_marker(pytest.mark.xdist_group(group))
    items.sort(key=_starts_first, reverse=True)


def _parameters(item):
    return item.callspec.params if hasattr(item, "callspec") else {}


def _is_sync_twin(item):
    """Whether this case differs from another only in that its handler is sync."""
    return _parameters(item).get("kind") == "sync" and "step" not in _parameters(item)


def _is_redundant(item):
    """A backend cannot tell sync from async handlers, so only a local and a remote one try both."""
    return _is_sync_twin(item) and _parameters(item).get("backend") not in (None, "sqlite", "redis")


def _is_quick(item):
    """Whether `make test` runs this case."""
    backend = _parameters(item).get("backend")
    if backend in SMOKE_SERVERS:
        return item.get_closest_marker("smoke") is not None and not _is_sync_twin(item)
    return backend in (None, "sqlite") and item.nodeid.startswith(
        ("tests/unit/", "tests/contract/")
    )


def _starts_first(item):
    """A long test that started late would run on alone after all the others had ended."""
    # `make stand-ins` deals tests out in runs of neighbours, so one process would get them all.
    return bool(item.get_closest_marker("long")) and not item.get_closest_marker("stand_in")


def _server_group(item):
    """The cases of one group run in one pytest process, and so share one server.

    Processes never share a server, because tests kill it.
    """
    backend = _parameters(item).get("backend")
    if backend in SMOKE_SERVERS and item.get_closest_marker("quick"):
        return backend
    if backend == "rabbitmq":  # A node is too heavy for more than two processes to have one.
        return ("rabbitmq", "rabbitmq2")[zlib.crc32(item.originalname.encode()) % 2]
    return None


@pytest.fixture(autouse=True)
def forget_unwritten_history():
    """Without this, the apps of past tests would keep writing to stores that are gone."""
    yield
    for recorder in list(history._recorders):
        with recorder._lock:
            recorder._unwritten.clear()


@pytest.fixture(scope="session")
def servers():
    """A function that returns a backend's server, and starts it on first use."""
    running = {}

    def get(backend):
        if backend not in running:
            running[backend] = start_server(backend)
        return running[backend]

    yield get
    # Apps that are not collected yet would print warnings about these servers into the summary.
    logging.getLogger("postroad").addHandler(logging.NullHandler())
    for server in running.values():
        server.stop()


@pytest.fixture
def rig(request, backend, servers, tmp_path):
    """An empty namespace on a real broker, with ways to make that broker fail."""
    # A smoke test is the only check of its guarantee on this broker in `make test`.
    must_run = backend in SMOKE_SERVERS and request.node.get_closest_marker("smoke")
    give_up = pytest.fail if must_run else pytest.skip
    with servers(backend).rig(tmp_path) as rig:
        for marker in request.node.iter_markers("needs"):
            for feature, wanted in marker.kwargs.items():
                if getattr(rig.features, feature) != wanted:
                    give_up(f"{backend} declares {feature}={getattr(rig.features, feature)}")
        for glob, limit in rig.stand_in_limits.items():
            if fnmatchcase(request.node.nodeid, glob):
                pytest.skip(f"{backend}'s stand-in {limit}")
        yield rig


@pytest.fixture
def postgres_url(servers, tmp_path):
    """A database beside the test's broker."""
    with servers("postgres").rig(tmp_path) as rig:
        yield rig.url


@pytest.fixture
def site(rig, tmp_path):
    """The scenario app on that broker, with real worker processes."""
    with Site(rig, tmp_path) as site:
        yield site


@pytest.fixture
def patient_consumers(backend, monkeypatch):
    """A short lease does not also shorten the request timeout of a consumer in this process."""
    if name := {"postgres": "PostgresConnection", "redis": "RedisConnection"}.get(backend):
        module = import_module(f"postroad.backends.{backend}.consumer")
        connect = getattr(module, name)
        monkeypatch.setattr(module, name, lambda server, _timeout: connect(server, TIMEOUT))


@pytest.fixture(params=["sync", "async"])
def kind(request):
    """Runs the test once with a sync handler and once with an async one."""
    return request.param


@pytest.fixture
def app(tmp_path):
    """An app on a SQLite file, for what lies above the backends."""
    return App("shop", broker=f"sqlite:///{tmp_path}/app.db")
