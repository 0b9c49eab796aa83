"""What MkDocs adds to `docs/`: the README as the first page, the changelog, the examples, and the generated reference."""

import re
import runpy
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

_ROOT = Path(__file__).parents[2]
_LINK_TO_EXAMPLES = re.compile(r"\]\(\.\./((?:\.\./)*examples/)")


def on_files(files: Files, config: MkDocsConfig) -> Files:
    reference = runpy.run_path(str(Path(__file__).with_name("reference.py")))
    added = {
        "index.md": (_ROOT / "README.md").read_text("utf-8").replace("](docs/", "]("),
        "CHANGELOG.md": (_ROOT / "CHANGELOG.md").read_text("utf-8").replace("](docs/", "]("),
        "commands.md": reference["commands_page"](),
        "python.md": reference["python_page"](),
        **{f"examples/{path.name}": path.read_text("utf-8") for path in _ROOT.glob("examples/*.py")},
    }
    for name, content in added.items():
        files.append(File.generated(config, name, content=content))
    return files


def on_page_markdown(markdown: str, **_: object) -> str:
    """The examples lie beside `docs/` in the repository, and inside the site."""
    return _LINK_TO_EXAMPLES.sub(r"](\1", markdown)
