"""Text on the page: masking passwords in it, and cutting it to length."""

from html import escape, unescape

import htpy as h

from shardfleet.text.display import printable
from shardfleet.text.passwords import without_passwords


def render_masked(page: h.Element) -> str:
    """Render the page with passwords masked and control characters spelled out in all of its text."""
    parts = []
    for chunk in page.iter_chunks():
        if chunk.startswith("<"):  # a tag, since htpy escapes this character in text
            parts.append(printable(chunk))
        else:
            text = without_passwords(unescape(chunk))
            parts.append(escape(printable(text)))
    return "".join(parts)


def shortened(text: str, most: int) -> str:
    return text if len(text) <= most else text[: most - 1] + "…"


def tail(text: str, most: int) -> str:
    """Keep the end of a long text. It is masked first, because a cut could hide what marks a password."""
    return text if len(text) <= most else "…" + without_passwords(text)[-most:]
