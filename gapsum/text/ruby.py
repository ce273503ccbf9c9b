"""Removes ruby from HTML: the readings that Japanese and Chinese pages print above their characters."""

import re
from typing import Any

import regex

from gapsum.text.words import UNSPACED_SCRIPTS

_RUBY_TAG = re.compile(r"<(?:ruby|rt|rp|rtc)[\s>]", re.IGNORECASE)
# Inside a ruby element, such white space only lays out the page's source.
_LAYOUT_SPACE = regex.compile(rf"(?<=[{UNSPACED_SCRIPTS}])\s+|\s+(?=[{UNSPACED_SCRIPTS}])|\s*\n\s*")


def without_ruby(html: str) -> str:
    """Return the page with each ruby element replaced by its base text."""
    if not _RUBY_TAG.search(html):
        return html
    from resiliparse.parse.html import HTMLTree  # It knows the end tags that HTML5 lets ruby leave out.

    tree: Any = HTMLTree.parse(html)
    # Inner elements go first, so that none is visited after its parent was removed.
    for element in reversed(list(tree.document.query_selector_all("ruby, rt, rp, rtc"))):
        base_text = _LAYOUT_SPACE.sub("", element.text) if element.tag == "ruby" else ""
        element.parent.replace_child(tree.create_text_node(base_text), element)
    return str(tree.document.html)
