"""The schema's migration steps, and the script that applies them."""

from postroad.backends.shared.migrations import load_steps
from postroad.backends.shared.sql import load_statements

SQL = load_statements(__package__, "migrate.sql")

STEPS = load_steps(__package__)
VERSION = max(step.version for step in STEPS)


def migration_script() -> str:
    """One transaction that applies whichever steps a database lacks."""
    steps = (SQL["step"].format(version=step.version, sql=step.sql()) for step in STEPS)
    return SQL["script"].format(steps="\n\n".join(steps))
