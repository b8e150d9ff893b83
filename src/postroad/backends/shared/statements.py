"""SQL kept in files, as blocks that each start with `-- name: ...`."""

import re
from importlib.resources import files


def read_sql(package: str, filename: str) -> str:
    return (files(package) / "sql" / filename).read_text("utf-8")


def load_statements(package: str, filename: str) -> dict[str, str]:
    _, *parts = re.split(r"^-- name: (\w+)\n", read_sql(package, filename), flags=re.MULTILINE)
    return dict(zip(parts[::2], map(str.strip, parts[1::2]), strict=True))
