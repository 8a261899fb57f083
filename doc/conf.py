"""Sphinx's settings. `make docs` builds the manual into build/manual."""

import re
from pathlib import Path

import polyfuse

project = "polyfuse"
version = release = polyfuse.__version__

extensions = ["myst_parser", "sphinx.ext.autodoc"]
myst_heading_anchors = 3
default_role = "code"
highlight_language = "none"
autodoc_typehints = "none"
autodoc_default_options = {"members": True, "imported-members": True, "member-order": "bysource"}
html_title = f"polyfuse {version}"
html_theme_options = {"page_width": "1150px", "fixed_sidebar": False}
html_show_copyright = False

README = Path(__file__).parents[1] / "README.md"
PUBLIC_IN_KERNEL = {"name", "inames", "steps", "to_loopy"}


def add_contents(app, page, source):
    """The README's tables give the groups of pages. Any that they lack come last."""
    if page == "index":
        _, *parts = re.split(r"^### (.*)$", README.read_text("utf-8"), flags=re.M)
        tables = (re.findall(r"^\| \[.*?\]\(doc/([\w-]+)\.md\)", x, re.M) for x in parts[1::2])
        groups = dict(zip(parts[::2], tables))
        groups[parts[-2]] += sorted(app.env.found_docs.difference([page], *groups.values()))
        for title, pages in groups.items():
            source[0] += "\n".join(
                ["\n```{toctree}", ":hidden:", f":caption: {title}", *pages, "```\n"]
            )


def is_internal(app, kind, name, member, skipped, options):
    in_kernel = kind != "module" and app.env.temp_data.get("autodoc:class") == "Kernel"
    return True if in_kernel and name not in PUBLIC_IN_KERNEL else None


def setup(app):
    app.connect("source-read", add_contents)
    app.connect("autodoc-skip-member", is_internal)
