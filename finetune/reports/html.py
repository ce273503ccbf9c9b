"""HTML in which any string is text, unless it was built here."""

import base64
import hashlib
import html
import re
from collections.abc import Iterable

from finetune.reports.results_table import Table

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1d2430; background: #fff; max-width: 1080px;
       margin: 0 auto; padding: 24px 24px 80px; }
h1, h2, h3, h4, p, li, summary { overflow-wrap: anywhere; }
h1 { font-size: 28px; margin: 24px 0 4px; }
h1:not(:first-child) { margin-top: 72px; }
h2 { font-size: 21px; margin: 40px 0 12px; padding-bottom: 4px; border-bottom: 2px solid #1d2430; }
h3 { font-size: 17px; margin: 28px 0 8px; }
h4 { font-size: 12px; margin: 0 0 4px; color: #5b6675; }
.note { color: #5b6675; font-size: 13px; margin: 6px 0; }
.warning { background: #fff6e0; border-left: 4px solid #e69f00; padding: 8px 12px; white-space: pre-wrap; }
.wide { overflow-x: auto; margin: 12px 0; }
table { border-collapse: collapse; font-size: 14px; font-variant-numeric: tabular-nums; }
th, td { padding: 5px 12px; text-align: left; vertical-align: top; border-bottom: 1px solid #e2e6ec; }
th { background: #f3f5f8; vertical-align: bottom; min-width: 4em; }
td { white-space: nowrap; }
.number { text-align: right; }
img { display: block; width: 100%; margin: 12px 0; }
.sample { display: grid; grid-template-columns: 2fr 1fr 1fr; margin: 12px 0; border: 1px solid #d5dae2;
          border-radius: 6px; overflow: hidden; }
.sample > div { padding: 10px 14px; min-width: 0; max-height: 280px; overflow-y: auto; }
.sample > div:first-child { background: #f3f5f8; }
.sample > div + div { border-left: 1px solid #d5dae2; }
.sample p { margin: 0 0 10px; font-size: 14px; white-space: pre-wrap; unicode-bidi: plaintext; }
.form { display: grid; grid-template-columns: 1fr 1fr; gap: 24px; align-items: start; }
.form > div:first-child { background: #f3f5f8; padding: 0 14px; max-height: 85vh; overflow-y: auto; }
.form p { white-space: pre-wrap; unicode-bidi: plaintext; }
.form fieldset { border: 1px solid #d5dae2; border-radius: 6px; margin-bottom: 20px; }
.form fieldset label { margin-right: 16px; }
.form input[type=text] { width: 100%; font: inherit; }
footer { position: fixed; inset: auto 0 0; padding: 10px; background: #1d2430; color: #fff; text-align: center; }
button { font: inherit; margin-right: 16px; }
details { margin: 16px 0; }
summary { cursor: pointer; font-weight: 600; }
@media (max-width: 700px) { .sample, .form { grid-template-columns: 1fr; } .sample > div + div { border-left: 0; } }
@media print { .sample > div { max-height: none; } }
"""


class Html(str):
    """Markup. Every other string is escaped on its way into the page."""


def joined(parts: Iterable[str]) -> Html:
    return Html("".join(part if isinstance(part, Html) else html.escape(part) for part in parts))


def tag(name: str, *children: str, css: str = "") -> Html:
    return Html(f"<{name}{f' class={css}' if css else ''}>{joined(children)}</{name}>")


def note(text: str) -> Html:
    return tag("p", text, css="note")


def warning(text: str) -> Html:
    return tag("p", text, css="warning")


def folded(title: str, *children: str) -> Html:
    return tag("details", tag("summary", title), *children)


def table(contents: Table) -> Html:
    def line(name: str, texts: Iterable[str]) -> Html:
        texts = (re.sub("^ ", "\N{FIGURE SPACE}", text) for text in texts)  # Padding as wide as a digit.
        return tag("tr", *(tag(name, t, css="number" * (i in contents.numbers)) for i, t in enumerate(texts)))

    return tag("div", tag("table", line("th", contents.header), *(line("td", r) for r in contents.rows)), css="wide")


def image(svg: bytes, description: str) -> Html:
    return Html(
        f'<img alt="{html.escape(description)}" src="data:image/svg+xml;base64,{base64.b64encode(svg).decode()}">'
    )


def page(title: str, parts: Iterable[str], script: str = "") -> str:
    policy = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
    if script:  # No other script can run.
        policy += f"; script-src 'sha256-{base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()}'"
        parts = [*parts, Html(f"<script>{script}</script>")]
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">\n'
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f"{tag('title', title)}\n<style>{_STYLE}</style></head>\n<body>{joined(parts)}</body></html>\n"
    )
