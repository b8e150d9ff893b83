"""MkDocs hooks. The pages link to each other as files of the repository, and these adapt that."""

import re
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parent.parent
# The pages that lie outside docs/, and their names in the site.
OUTSIDE = {"README.md": "overview.md", "ARCHITECTURE.md": "architecture.md"}


def on_files(files, config):
    for path, name in OUTSIDE.items():
        files.append(File.generated(config, name, content=(ROOT / path).read_text()))
    return files


def on_page_markdown(markdown, **_):
    markdown = markdown.replace("](docs/", "](")
    for path, name in OUTSIDE.items():
        markdown = re.sub(rf"\]\((\.\./)?{re.escape(path)}", f"]({name}", markdown)
    # The site has no copy of the source or the examples, so a link to them becomes its text.
    return re.sub(r"\[([^\]]+)\]\((\.\./|examples/)[^)]*\)", r"\1", markdown)
