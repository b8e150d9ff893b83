import re

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.programs import installed
from tests.support.waiting import TIMEOUT

expect.set_options(timeout=TIMEOUT * 1000)


@pytest.fixture
def page():
    """A tab in Chromium. The test fails if any tab of its browser reports an error."""
    program = installed("chromium")
    with sync_playwright() as playwright:
        context = playwright.chromium.launch(executable_path=program).new_context()
        context.set_default_timeout(TIMEOUT * 1000)
        errors = []
        context.on("weberror", lambda failure: errors.append(str(failure.error)))
        context.on("console", lambda line: line.type == "error" and errors.append(line.text))
        yield context.new_page()
        # Chromium also reports a login form, a removed queue, a late edit, and being offline.
        expected = "status of 40[149]|ERR_INTERNET_DISCONNECTED"
        assert [text for text in errors if not re.search(expected, text)] == []
