import gc

import pytest


@pytest.fixture(scope="module")
def no_old_apps():
    """An app that is collected under `FakeTimeLoop` would close its real connections on it."""
    gc.collect()
