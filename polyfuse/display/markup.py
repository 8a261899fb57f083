"""HTML that escapes whatever it is given, and that reads well on light and dark pages."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from html import escape
from importlib import import_module
from itertools import starmap
from typing import Any

BLUE, ORANGE, GREEN, RED, PURPLE = "#2f81f7", "#d9820b", "#24a148", "#f03e3e", "#a468f0"
"""Hues of middle brightness, which show on white and on black."""
HUES = (BLUE, ORANGE, GREEN, PURPLE, "#12a5b5", "#d6589f")
"""Those of launches, in turn."""


def _text(hue: str) -> str:
    # No notebook tells its outputs the theme in the same way, but all set the text's colour.
    return f"color: color-mix(in srgb, {hue} 70%, currentColor);"


def _tint(hue: str, percent: int) -> str:
    return f"background: color-mix(in srgb, {hue} {percent}%, transparent);"


_HUE_STYLES = "\n".join(f".pf-hue{n} {{ {_text(x)} {_tint(x, 18)} }}" for n, x in enumerate(HUES))
_STYLE = f"""
.pf {{ display: grid; grid-template-columns: minmax(0, 1fr); line-height: 1.45;
  white-space: normal; overflow-x: auto; }}
div.pf pre, div.pf code {{ font-family: var(--jp-code-font-family, monospace); font-size: 13px;
  color: inherit; background: none; padding: 0; word-break: normal; }}
div.pf pre {{ margin: 4px 0 8px; padding: 8px 10px; border-radius: 4px; line-height: 1.45;
  white-space: pre; overflow: auto; max-height: 36em; {_tint("gray", 10)} }}
div.pf table {{ border-collapse: collapse; margin: 4px auto 8px 0; table-layout: auto;
  color: inherit; font-size: inherit; }}
div.pf table tbody tr, div.pf table tbody tr:nth-child(n) {{ background: none; }}
div.pf td, div.pf th {{ padding: 2px 10px; text-align: left; vertical-align: top; }}
div.pf .pf-number {{ text-align: right; font-variant-numeric: tabular-nums; white-space: nowrap; }}
.pf summary {{ cursor: pointer; display: list-item; }}
.pf-styled {{ display: block !important; }}
.pf-unstyled {{ display: none; }}
.pf svg {{ max-width: 100%; height: auto; }}
.pf-quiet, .pf-cm {{ opacity: 0.72; }}
.pf-badge, .pf-nest .pf-c1 {{ padding: 0 6px; border-radius: 8px; white-space: nowrap; }}
.pf-nest .pf-c1 {{ {_text(BLUE)} {_tint(BLUE, 16)} }}
.pf-good {{ {_text(GREEN)} {_tint(GREEN, 16)} }}
.pf-doubtful {{ {_text(ORANGE)} {_tint(ORANGE, 16)} }}
.pf-bad {{ {_text(RED)} {_tint(RED, 16)} }}
div.pf pre.pf-message {{ white-space: pre-wrap; border-left: 3px solid {RED}; }}
{_HUE_STYLES}
div.pf pre.pf-wrapped {{ white-space: pre-wrap; }}
.pf-inset {{ margin-left: 1.2em; }}
.pf-listing {{ margin: 6px 0; padding: 4px 0; overflow: auto; border-radius: 4px;
  {_tint("gray", 10)} }}
div.pf .pf-listing table {{ margin: 0; }}
div.pf .pf-listing td {{ padding: 0 8px; max-width: none; }}
div.pf .pf-listing pre {{ margin: 0; padding: 0; background: none; overflow: visible; }}
.pf-k, .pf-ow, .pf-cp {{ {_text(PURPLE)} }}
.pf-kt, .pf-nb, .pf-nf {{ {_text(BLUE)} }}
.pf-mi, .pf-mf, .pf-mh {{ {_text(GREEN)} }}
.pf-s, .pf-s1, .pf-s2 {{ {_text(ORANGE)} }}
.pf-sides {{ display: grid; grid-template-columns: 1fr 1fr; column-gap: 8px; margin: 4px 0 8px; }}
div.pf .pf-sides > code {{ display: flex; white-space: pre-wrap; overflow-wrap: anywhere;
  padding: 0 10px; border-radius: 0; {_tint("gray", 10)} }}
.pf-indent {{ flex: none; letter-spacing: -0.5ch; }}
div.pf .pf-sides > .pf-removed {{ {_tint(RED, 13)} }}
div.pf .pf-sides > .pf-added {{ {_tint(GREEN, 13)} }}
.pf del {{ text-decoration: none; {_tint(RED, 30)} }}
.pf ins {{ text-decoration: none; {_tint(GREEN, 32)} }}
""".replace("div.pf", "div.pf.pf.pf.pf")  # To outweigh JupyterLab's rules for these elements.


class Html(str):
    """Text that is markup already. Any other value is escaped."""


def join(children: Iterable[object]) -> Html:
    return Html("".join(c if isinstance(c, Html) else escape(str(c)) for c in children))


def element(tag: str, *children: object, style: str = "") -> Html:
    """`style` has the names of classes in the style sheet, without their prefix."""
    classes = " ".join(f"pf-{name}" for name in style.split())
    opening = f'{tag} class="{escape(classes)}"' if classes else tag
    return Html(f"<{opening}>{join(children)}</{tag}>")


def view(*children: object) -> Html:
    """One whole output. It carries its styles, since any other output may be deleted."""
    # The last two classes keep MathJax from reading a user's dollar signs.
    classes = "pf tex2jax_ignore mathjax_ignore"
    return Html(f'<div class="{classes}"><style>{_STYLE}</style>{join(children)}</div>')


def with_fallback(styled: Html, plain: Html) -> Html:
    """JupyterLab strips `<style>` and `<svg>` from an untrusted notebook. Then `plain` shows."""
    hidden = Html(f'<div class="pf-styled" style="display: none">{styled}</div>')
    return join([hidden, element("div", plain, style="unstyled")])


def note(*children: object) -> Html:
    return element("div", *children, style="quiet")


def folded(summary: object, *children: object) -> Html:
    return element("details", element("summary", summary), *children)


def table(
    header: Sequence[object], rows: Iterable[Sequence[object]], numbers: Collection[int] = ()
) -> Html:
    """The columns at the positions in `numbers` are aligned to the right."""

    def line(tag: str, cells: Sequence[object]) -> Html:
        styled = (element(tag, c, style="number" * (n in numbers)) for n, c in enumerate(cells))
        return element("tr", *styled)

    head = element("thead", line("th", header)) if header else ""
    return element("table", head, element("tbody", *(line("td", row) for row in rows)))


def text_table(
    header: Sequence[str], rows: Iterable[Sequence[str]], numbers: Collection[int] = ()
) -> str:
    """`table`, as text."""
    lines = [header, *rows]
    widths = [max(map(len, column)) for column in zip(*lines)]

    def aligned(position: int, cell: str) -> str:
        return (cell.rjust if position in numbers else cell.ljust)(widths[position])

    return "\n".join("  ".join(starmap(aligned, enumerate(line))).rstrip() for line in lines)


def highlighted(source: str, language: str) -> Html:
    """Without Pygments, the text has no colours."""
    try:
        pygments, lexers, formatters = map(
            import_module, ("pygments", "pygments.lexers", "pygments.formatters")
        )
    except ImportError:
        return join([source.rstrip()])
    formatter = formatters.HtmlFormatter(nowrap=True, classprefix="pf-")
    return Html(pygments.highlight(source, lexers.get_lexer_by_name(language), formatter).rstrip())


class HtmlView:
    """A result that shows as HTML where that can be shown, and else as its `str`."""

    def content(self) -> Html:
        raise NotImplementedError

    def _repr_html_(self) -> str:
        return str(view(self.content()))

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))

    def __repr__(self) -> str:
        return str(self)
