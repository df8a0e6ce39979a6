"""The Jinja templates of `[llm]`, and the columns that they use. A row's text is never read as a template."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jinja2
from jinja2 import meta, nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment

from shardfleet.spec.errors import PermanentError, UsageError
from shardfleet.text.display import one_line

_ROW = "row"  # for a column whose name is no variable's: {{ row["Review text"] }}


def _as_text(value: object) -> object:
    """What a value looks like in a prompt."""
    if value is None:
        return ""
    if isinstance(value, bytes):
        raise ValueError("it is given bytes. For a picture, name its column in `llm.images`")
    if isinstance(value, dict | list):
        return json.dumps(value, ensure_ascii=False, default=str)
    return value


_environment = ImmutableSandboxedEnvironment(
    undefined=jinja2.StrictUndefined, finalize=_as_text, keep_trailing_newline=True
)
_environment.globals.clear()  # or a column called `range` would be a function


class PromptTemplate:
    """`key` is what messages call it."""

    def __init__(self, source: str, key: str) -> None:
        self._key = key
        try:
            tree = _environment.parse(source)
            self._template = _environment.from_string(source)
            variables = meta.find_undeclared_variables(tree)
        except (jinja2.TemplateSyntaxError, RecursionError) as error:
            raise UsageError(
                f"`{key}` is not a valid template: {one_line(str(error)).rstrip('.')[:200]}.",
                'Write a column as {{ text }}, or as {{ row["Review text"] }}. '
                "Put other double braces between {% raw %} and {% endraw %}.",
            ) from None
        subscripts = _subscripts_of_row(tree) if _ROW in variables else []
        self._uses_row = bool(subscripts)
        self.columns = sorted(variables - {_ROW} | set(subscripts) if subscripts else variables)

    def filled(self, row: Mapping[str, Any]) -> str:
        """A column that this row lacks is null, as it is in a table. Raises PermanentError."""
        try:
            values = {name: _read_if_a_file(row.get(name)) for name in self.columns}
            return self._template.render(values | {_ROW: values} if self._uses_row else values)
        except Exception as error:
            raise PermanentError(f"`{self._key}` cannot be filled in: {error}.") from None


def _read_if_a_file(value: object) -> object:
    return value.read_text("utf-8-sig") if isinstance(value, Path) else value


def _subscripts_of_row(tree: nodes.Template) -> list[str]:
    """Empty if `row` is used in any other way, and so is itself a column."""
    names = [
        node.arg.value
        for node in tree.find_all(nodes.Getitem)
        if _is_row(node.node) and isinstance(node.arg, nodes.Const) and isinstance(node.arg.value, str)
    ]
    names += [node.attr for node in tree.find_all(nodes.Getattr) if _is_row(node.node)]
    uses = sum(map(_is_row, tree.find_all(nodes.Name)))
    return names if len(names) == uses else []


def _is_row(node: nodes.Node) -> bool:
    return isinstance(node, nodes.Name) and node.name == _ROW
