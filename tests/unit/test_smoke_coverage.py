"""`make test` checks every guarantee on every broker that it starts."""

import re
import subprocess
import sys

from tests.support.processes import ROOT
from tests.support.rigs import SMOKE_SERVERS


def test_make_test_runs_the_model_and_a_case_of_each_guarantee_on_each_of_its_brokers():
    numbers = re.findall(r"^(\d+)\. \*\*", (ROOT / "docs/guarantees.md").read_text(), re.MULTILINE)
    assert len(numbers) >= 12
    files = ["test_state_machine", *(f"test_{int(number):02}_" for number in numbers)]
    command = [sys.executable, "-m", "pytest", "tests/contract", "-m", "quick", "--co"]
    command.append("--verbosity=-1")  # Unlike -q, this overrides a -v in PYTEST_ADDOPTS.
    cases = subprocess.check_output(command, cwd=ROOT, text=True)
    missing = [
        (file, backend)
        for file in files
        for backend in ("sqlite", *SMOKE_SERVERS)
        if not re.search(rf"^tests/contract/{file}.*\[.*\b{backend}\b", cases, re.MULTILINE)
    ]
    assert missing == [], "Mark one test in each of these files with @pytest.mark.smoke."
