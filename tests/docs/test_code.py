"""Checks the code of every page against the API. tests/cli/test_manual.py runs whole programs."""

import ast
import re
import subprocess
import sys
import textwrap
from contextlib import suppress

from postroad import App
from tests.support.processes import ROOT

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
PINNED = (ROOT / "tests/unit/public_api.txt").read_text().splitlines()

# A fragment may use these without defining them. Any other undefined name is the reader's own.
PRELUDE = """\
# mypy: disable-error-code="name-defined, no-untyped-def, no-untyped-call, untyped-decorator"
# mypy: disable-error-code="no-any-return, empty-body, type-arg, var-annotated, misc, no-redef"
# mypy: disable-error-code="used-before-def, top-level-await, return"
from postroad import *
from postroad.admin import Admin
from postroad.testing import Kit
app: App
admin: Admin
kit: Kit
"""


def python_blocks():
    for page in PAGES:
        found = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
        for number, text in enumerate(found, 1):
            name = f"{page.stem.replace('-', '_')}_{number}"
            yield name, ast.parse(textwrap.dedent(text), name)


def imports_another_package(statement):
    match statement:
        case ast.ImportFrom(module=module) | ast.Import(names=[ast.alias(name=module)]):
            return (module or "").split(".")[0] not in {"postroad", *sys.stdlib_module_names}
    return False


def test_every_block_passes_the_type_checker(tmp_path):
    """Other packages are left out, since they would take mypy most of its time."""
    for name, tree in python_blocks():
        tree.body = [each for each in tree.body if not imports_another_package(each)]
        (tmp_path / f"{name}.py").write_text(PRELUDE + ast.unparse(tree))
    command = [sys.executable, "-m", "mypy", "--pretty", tmp_path]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_values_of_options_are_valid():
    """To the type checker, a rate, a duration or a cron expression is only text."""
    checked = 0
    for _, tree in python_blocks():
        for call in ast.walk(tree):
            if isinstance(call, ast.Call) and ast.unparse(call.func) == "app.task":
                options = {}
                for keyword in call.keywords:
                    with suppress(ValueError):  # The value is not a literal.
                        options[keyword.arg] = ast.literal_eval(keyword.value)
                App("manual").task(**options)
                checked += len(options)
    assert checked > 10


def test_every_command_and_flag_exists():
    used = set()
    for page in PAGES:
        lines = re.findall(r"(?:^|`|\$ )(postroad [a-z][^`|#\n]*)", page.read_text(), re.MULTILINE)
        for line in lines:
            command = re.match(r"postroad (dead [a-z]+|[a-z]+)", line)[0]
            used |= {command, *(f"{command} {flag}" for flag in re.findall(r"--[a-z-]+", line))}
    assert "postroad worker --burst" in used
    assert {each for each in used if f"$ {each}" not in PINNED and "--help" not in each} == set()


def test_the_page_of_options_lists_them_all():
    page = (ROOT / "docs/options.md").read_text()
    first_cells = "".join(re.findall(r"^\| (`.*?) \|", page, re.MULTILINE))
    options = {line.split()[1] for line in PINNED if line.startswith("option ")}
    options |= set(re.findall(r"postroad\.App\.__init__\((\w+)=", "".join(PINNED)))
    assert set(re.findall(r"`(\w+)`", first_cells)) == options


def test_the_index_leads_to_every_page():
    linked = set(re.findall(r"\]\(([\w-]+\.md)", (ROOT / "docs/index.md").read_text()))
    assert linked | {"index.md"} == {page.name for page in ROOT.glob("docs/*.md")}
