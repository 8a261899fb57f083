"""The examples in the README and the manual run, their links lead somewhere, and it builds."""

import re
from pathlib import Path

import pytest

import polyfuse as pf

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "doc").glob("*.md"))]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    with pf.CacheMode(True):  # An example may switch the cache off.
        for number, example in enumerate(examples(page)):
            # jit needs the source of a function with loops.
            (path := tmp_path / f"example_{number}.py").write_text(example)
            exec(compile(example, path, "exec"), names)


def test_links_and_the_table_of_pages():
    pages = [*PAGES, ROOT / "CHANGELOG.md"]
    links = {page: re.findall(r"\]\(([\w/.-]+\.md)", page.read_text()) for page in pages}
    assert [
        link for page in pages for link in links[page] if not (page.parent / link).exists()
    ] == []
    assert {ROOT / link for link in links[PAGES[0]]} == set(PAGES[1:]) - {ROOT / "doc/index.md"}


def test_sphinx_builds_it_without_warnings(tmp_path, run_python):
    arguments = ["--fail-on-warning", "--quiet", str(ROOT / "doc"), str(tmp_path)]
    run_python(f"from sphinx.cmd.build import main; raise SystemExit(main({arguments}))")
    documented = set(re.findall(r'id="polyfuse\.([\w.]+)"', (tmp_path / "api.html").read_text()))
    assert set(pf.__all__) - documented <= {"__version__"}
    assert "Kernel.to_loopy" in documented and "Kernel.fingerprint" not in documented
