"""HTML in which everything is text, unless it was made here."""

from collections.abc import Iterable
from html import escape
from typing import Union

from shardfleet.text.display import printable
from shardfleet.text.passwords import without_passwords


class Html(str):
    pass


Child = Union[str, None, Iterable["Child"]]  # noqa: UP007 (a forward reference cannot be or-ed)


def tag(name: str, /, *children: Child, **attributes: str | float | None) -> Html:
    """`name` may carry classes, as in `div.card.wide`. In an attribute's name, `_` stands for `-`."""
    name, *classes = name.split(".")
    given = {"class": " ".join(classes) or None} | attributes
    inside = "".join(
        f' {key.replace("_", "-")}="{escape(printable(str(value)))}"'
        for key, value in given.items()
        if value is not None
    )
    return Html(f"<{name}{inside}>{_rendered(children)}</{name}>")


def _rendered(child: Child) -> str:
    if isinstance(child, str):
        return child if isinstance(child, Html) else escape(printable(without_passwords(child)))
    return "".join(map(_rendered, child or ()))


def shortened(text: str, most: int) -> str:
    return text if len(text) <= most else text[: most - 1] + "…"


def tail(text: str, most: int) -> str:
    return text if len(text) <= most else "…" + without_passwords(text)[-most:]
