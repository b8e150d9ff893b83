import os
import signal
import zlib
from fnmatch import fnmatchcase

import pytest
from hypothesis import settings

from postroad import App
from postroad.telemetry import history
from tests.support.rigs import BACKENDS, STAND_INS, start_server
from tests.support.site import Site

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
        test = metafunc.definition.name
        metafunc.parametrize("backend", [pytest.param(n, marks=_marks(n, test)) for n in names])


def _marks(backend, test):
    """Each process starts servers of its own, which its tests may therefore kill."""
    if backend == "rabbitmq":  # A node is too heavy for more than two processes to have one.
        return [pytest.mark.xdist_group(f"rabbitmq{zlib.crc32(test.encode()) % 2}")]
    return [pytest.mark.stand_in] if backend in STAND_INS else []


def pytest_collection_modifyitems(items):
    """A backend cannot tell sync from async handlers, so one local and one remote try both."""

    def is_needed(item):
        given = item.callspec.params if hasattr(item, "callspec") else {}
        is_twin = given.get("kind") == "sync" and "step" not in given
        return not is_twin or given.get("backend") in (None, "sqlite", "redis")

    items[:] = filter(is_needed, items)


def pytest_configure(config):
    config.addinivalue_line("markers", "on(*backends): run on these backends only")
    config.addinivalue_line("markers", "chaos: too slow for `make test`, and run by `make chaos`")
    config.addinivalue_line("markers", "packaging: installs with pip, and run by `make packaging`")
    config.addinivalue_line("markers", "stand_in: on a mock or on moto, run by `make stand-ins`")
    config.addinivalue_line("markers", "needs(**features): skip where `Features` differ")


@pytest.fixture(autouse=True)
def forget_unwritten_history():
    """Or the apps of past tests would go on calling on stores that are gone."""
    yield
    for recorder in list(history._recorders):
        with recorder._lock:
            recorder._unwritten.clear()


@pytest.fixture(scope="session")
def servers():
    running = {}

    def get(backend):
        if backend not in running:
            running[backend] = start_server(backend)
        return running[backend]

    yield get
    for server in running.values():
        server.stop()


@pytest.fixture
def rig(request, backend, servers, tmp_path):
    """An empty corner of a real broker, with the means to make it fail."""
    with servers(backend).rig(tmp_path) as rig:
        for marker in request.node.iter_markers("needs"):
            for feature, wanted in marker.kwargs.items():
                if getattr(rig.features, feature) != wanted:
                    pytest.skip(f"{backend} declares {feature}={getattr(rig.features, feature)}")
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


@pytest.fixture(params=["sync", "async"])
def kind(request):
    return request.param


@pytest.fixture
def app(tmp_path):
    """An app on a SQLite file, for what lies above the backends."""
    return App("shop", broker=f"sqlite:///{tmp_path}/app.db")
