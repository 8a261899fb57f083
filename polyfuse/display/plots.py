"""Matplotlib figures whose ink follows the page's theme. They leave pyplot alone."""

from __future__ import annotations

import io
import re
from base64 import b64encode
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from polyfuse.display.markup import Html, join, note, view, with_fallback
from polyfuse.extras import MissingExtra, require

INK = "#010203"
"""Black in a file. On a page it becomes the colour of the text."""

_INKED = "text.color axes.edgecolor axes.labelcolor xtick.color ytick.color grid.color"
_SETTINGS = {
    **dict.fromkeys(_INKED.split(), INK),
    "axes.facecolor": "none",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "font.size": 9.5,
    "grid.alpha": 0.12,
    "legend.frameon": False,
    "svg.fonttype": "none",
    "text.parse_math": False,
}


def matplotlib(module: str) -> Any:
    return require(f"matplotlib.{module}", extra="notebook", purpose="Plotting")


@contextmanager
def drawing() -> Iterator[None]:
    """Make figures inside this, so that the user's own style doesn't reach them."""
    with matplotlib("style").context(["default", _SETTINGS]):
        yield


def new_figure(width: float, height: float) -> Any:
    """The sizes are in inches."""
    figure = matplotlib("figure").Figure(figsize=(width, height), layout="constrained")
    # A notebook shows a figure by itself only once pyplot is in use.
    figure._repr_html_ = partial(_as_output, figure)
    return figure


def _as_output(figure: Any) -> str:
    return str(view(_picture(figure)))


def _picture(figure: Any) -> Html:
    stream = io.StringIO()
    with drawing():
        figure.savefig(stream, format="svg", transparent=True, bbox_inches="tight")
    svg = stream.getvalue()
    # Inline, the figure's style sheet would apply to the whole page.
    svg = re.sub(r"<(style|metadata)\b.*?</\1>", "", svg[svg.index("<svg") :], flags=re.DOTALL)
    on_white = b64encode(svg.replace("<svg", '<svg style="background: white"', 1).encode())
    image = Html(f'<img alt="A plot" src="data:image/svg+xml;base64,{on_white.decode()}"/>')
    return with_fallback(Html(svg.replace(INK, "currentColor")), image)


def plot_or(draw: Callable[[], Any], substitute: object = "") -> Html:
    """The figure that `draw` makes. Without Matplotlib, the substitute and what to install."""
    try:
        return _picture(draw())
    except MissingExtra as error:
        return join([substitute, note(error)])
