"""The lessons in notebooks/ run from top to bottom, and every view in them renders."""

import json
import traceback
from pathlib import Path

import pytest

from polyfuse.display.panel import Panel

LESSONS = sorted((Path(__file__).parents[2] / "notebooks").glob("*.ipynb"))


def code_cells(lesson):
    cells = json.loads(lesson.read_text("utf-8"))["cells"]
    return [cell for cell in cells if cell["cell_type"] == "code"]


@pytest.mark.parametrize("lesson", LESSONS, ids=lambda lesson: lesson.stem)
def test_a_lesson_runs(lesson, shell, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # IPython prints the error of a view that fails to render, and goes on.
    errors = []
    shell.showtraceback = lambda *_, **__: errors.append(traceback.format_exc())
    for cell in code_cells(lesson):
        outcome = shell.run_cell("".join(cell["source"]))
        outcome.raise_error()
        assert errors == []
        # A widget shows its errors instead of raising them.
        assert not isinstance(outcome.result, Panel) or "GB/s" in repr(outcome.result)


def test_lessons_are_numbered_and_stored_without_outputs():
    assert [lesson.name.partition("-")[0] for lesson in LESSONS] == list("123456789")
    for lesson in LESSONS:
        assert not any(cell["outputs"] or cell["execution_count"] for cell in code_cells(lesson))
