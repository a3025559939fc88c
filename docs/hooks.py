"""MkDocs hooks: give the site the repository's layout, so that one link serves both, and generate two references."""

import io
import re
from contextlib import redirect_stdout, suppress
from pathlib import Path
from typing import Any

from mkdocs.structure.files import File, Files

from i2i_zoo import cli
from i2i_zoo.analysis import catalogue

ROOT = Path(__file__).parents[1]
PAGES = ["*.md", "LICENSE", "docs/**/*.md", "docs/*.png", "docs/*.jpg", "docs/*.svg", "configs/**/README.md"]


def on_files(files: Files, config: Any) -> Files:
    """Return the theme's `files`, and every page and image at its path in the repository."""
    theme = [file for file in files if file.src_dir != config.docs_dir]
    paths = sorted(path.relative_to(ROOT).as_posix() for pattern in PAGES for path in ROOT.glob(pattern))
    return Files([*theme, *(File(path, str(ROOT), config.site_dir, config.use_directory_urls) for path in paths)])


def on_page_markdown(markdown: str, **page: Any) -> str:
    """Return `markdown` with the generated text in place of each marker."""
    renderers = dict(catalogue=_render_catalogue, commands=_render_commands)
    return re.sub(r"<!-- (catalogue|commands) -->", lambda match: renderers[match[1]](), markdown)


def _render_commands() -> str:
    parts = []
    for name in cli.COMMANDS:
        with redirect_stdout(io.StringIO()) as help_text, suppress(SystemExit):
            cli.main([name, "--help"])
        parts.append(f"## `{name}`\n\n```text\n{help_text.getvalue()}```")
    return "\n\n".join(parts)


def _render_catalogue() -> str:
    parts = []
    for heading, group in catalogue.list_components().items():
        parts.append(f"## {heading.capitalize()}")
        for name, component in group.items():
            summary, _, details = catalogue.get_description(component).partition("\n")
            parameters = "".join(f"\n    {line}," for line in catalogue.format_parameters(component))
            parts += [f"### {name}", summary, f"```python\n{name}({parameters}{chr(10) * bool(parameters)})\n```"]
            parts.append(_convert_to_markdown(details))
    return "\n\n".join(parts)


def _convert_to_markdown(docstring: str) -> str:
    """Return `docstring` with each section, such as Args, as a Markdown list."""
    text = re.sub(r"^(\w[\w ]*):$", r"*\1*\n", docstring, flags=re.M)
    return re.sub(r"^    ([\w*][\w, *]*):", r"- `\1`:", text, flags=re.M)
