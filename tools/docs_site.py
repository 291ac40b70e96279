"""What `make docs` adds to MkDocs, so that the pages and docstrings read the same in a clone and on the site."""

import re
from pathlib import Path
from typing import Any

import griffe
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).resolve().parent.parent
LINK = re.compile(r"\[([^\]]+)\]\((?!https?:)([^)#]+)[^)]*\)")


def on_config(config: MkDocsConfig) -> None:
    """The menu is the README's table of pages."""
    table = (ROOT / "README.md").read_text(encoding="utf-8").partition("## Manual")[2]
    rows = re.findall(r"^\| (.*?) \| (.*\]\(.*) \|$", table, re.MULTILINE)
    sections = [{job: [{title: path} for title, path in LINK.findall(pages)]} for job, pages in rows]
    config.nav = [{"Home": "README.md"}, *sections]


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """The site has the clone's layout: its pages, and the files that they link to. MkDocs reports any other link."""
    pages = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
    linked = [page.parent / path for page in pages for _, path in LINK.findall(page.read_text(encoding="utf-8"))]
    paths = sorted({path.resolve().relative_to(ROOT) for path in pages + linked if path.is_file()})
    theme = [file for file in files if file.src_dir != config.docs_dir]
    return Files(theme + [File(str(path), str(ROOT), config.site_dir, config.use_directory_urls) for path in paths])


class Docstrings(griffe.Extension):
    """Translates the Sphinx conventions that the docstrings share with torch's and MONAI's."""

    def on_instance(self, *, obj: griffe.Object, **kwargs: Any) -> None:
        if obj.docstring:
            text = re.sub(r":(?:func|class|meth|attr|data):`~?([^`]+)`", r"`\1`", obj.docstring.value)
            obj.docstring.value = re.sub(r"^Example:$", "Examples:", text, flags=re.MULTILINE)

    def on_module_members(self, *, mod: griffe.Module, **kwargs: Any) -> None:
        """A package that imports all of MONAI's names has no `__all__`. It documents those that are its own."""
        if mod.exports is None and mod.is_init_module:
            mod.exports = [name for name, source in mod.imports.items() if source.startswith(f"{mod.path}.")]
