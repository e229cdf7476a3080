"""The prompt template of a batch: sandboxed Jinja2, filled from one row."""

import json
import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

from jinja2 import StrictUndefined, TemplateSyntaxError, UndefinedError, meta, nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment

from jackstay.errors import RequestError

WHOLE_ROW = "row"


@lru_cache(maxsize=4096)
def fold(name: str) -> str:
    """How a column and a variable are matched: ` Review Text` and `review_text` are the same."""
    return re.sub(r"\W+", "_", name.casefold()).strip("_")


class PromptTemplate:
    def __init__(self, source: str) -> None:
        self.source = source
        try:
            tree = _ENVIRONMENT.parse(source)
            self._template = _ENVIRONMENT.from_string(source)
        except TemplateSyntaxError as error:
            raise RequestError(f"the prompt template, line {error.lineno}: {error}") from None
        # Not only the undeclared names: a column may be called `range` or `namespace`.
        self._variables = {name.name for name in tree.find_all(nodes.Name) if name.ctx == "load"}
        if not self._variables:
            raise RequestError(
                "the prompt uses no column, so every row would get the same one: "
                "write a column as {{ name }}, or name a file that holds the template"
            )
        self.columns = sorted(
            {*meta.find_undeclared_variables(tree), *_row_keys(tree)} - {WHOLE_ROW}
        )
        """The columns that it names."""

    def find_empty_columns(self, row: dict[str, Any]) -> set[str]:
        cells = _Cells(row)
        columns = filter(None, map(cells.find, self.columns))
        return {name for name in columns if not str(_as_text(row[name])).strip()}

    def fill(self, row: dict[str, Any]) -> str:
        cells = _Cells(row)
        values: dict[str, Any] = {WHOLE_ROW: cells}
        for name in self._variables:
            if (column := cells.find(name)) is not None:
                values[name] = row[column]
        try:
            return self._template.render(values)
        except UndefinedError as error:
            message = f"the prompt template: {error}; the row has {', '.join(map(repr, row))}"
            raise RequestError(message) from None
        except Exception as error:  # A template computes with the row's values, so may raise any.
            raise RequestError(f"the prompt template: {type(error).__name__}: {error}") from None


class _Cells(dict[str, Any]):
    def find(self, name: str) -> str | None:
        """The column with exactly this name, or else the only one that folds as it does."""
        if name in self:
            return name
        alike = [column for column in self if fold(column) == fold(name)]
        return alike[0] if len(alike) == 1 else None

    def __missing__(self, name: str) -> Any:
        if not isinstance(name, str) or (column := self.find(name)) is None:
            raise KeyError(name)
        return self[column]


class _Environment(ImmutableSandboxedEnvironment):
    def getattr(self, obj: Any, attribute: str) -> Any:
        """`order.items` is the data under that key, where there is one, not the dict's method."""
        if isinstance(obj, dict) and attribute in obj:
            return obj[attribute]
        return super().getattr(obj, attribute)


def _as_text(value: Any) -> Any:
    """Show JSON's values as JSON does, not as Python does, and null as an empty cell."""
    if isinstance(value, dict | list | bool):
        return json.dumps(value, ensure_ascii=False)
    return "" if value is None else value


def _row_keys(tree: nodes.Template) -> Iterable[str]:
    """The names in `row.name` and `row["name"]`."""
    whole_row = nodes.Name(WHOLE_ROW, "load")
    for attribute in tree.find_all(nodes.Getattr):
        if attribute.node == whole_row and not hasattr(dict, attribute.attr):
            yield attribute.attr
    for item in tree.find_all(nodes.Getitem):
        if item.node == whole_row and isinstance(item.arg, nodes.Const):
            yield str(item.arg.value)


_ENVIRONMENT = _Environment(
    undefined=StrictUndefined, finalize=_as_text, keep_trailing_newline=True
)
