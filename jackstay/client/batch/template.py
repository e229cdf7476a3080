"""How a row becomes a prompt: a sandboxed Jinja2 template, or a column of chat messages."""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from typing import Any

from jinja2 import StrictUndefined, TemplateSyntaxError, UndefinedError, meta, nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment

from jackstay.client.batch.values import from_json, to_text
from jackstay.errors import RequestError

WHOLE_ROW = "row"

Messages = list[dict[str, Any]]

_RENAMED_SELF = "self_"
"""Jinja keeps the name `self` for the template itself. This one folds to the same column."""


@lru_cache(maxsize=4096)
def fold(name: str) -> str:
    """How a column and a variable are matched: ` Review Text` and `review_text` are the same."""
    return re.sub(r"\W+", "_", name.casefold()).strip("_")


def find_column(row: Mapping[str, Any], name: str) -> str | None:
    """The column with exactly this name, or else the only one that folds as it does."""
    if name in row:
        return name
    alike = [column for column in row if fold(column) == fold(name)]
    return alike[0] if len(alike) == 1 else None


class PromptTemplate:
    def __init__(self, source: str) -> None:
        self.source = source
        try:
            tree = _ENVIRONMENT.parse(source)
            names = list(tree.find_all(nodes.Name))
            for name in names:
                if name.name == "self":
                    name.name = _RENAMED_SELF
            undeclared = meta.find_undeclared_variables(tree)
            keys = list(_row_keys(tree))
            self._template = _ENVIRONMENT.from_string(tree)
        except TemplateSyntaxError as error:
            raise RequestError(f"the prompt template, line {error.lineno}: {error}") from None
        # Not only the undeclared names: a column may be called `range` or `namespace`.
        loaded = [name.name for name in names if name.ctx == "load"]
        if not loaded:
            raise RequestError(
                "the prompt uses no column, so every row would get the same one: "
                "write a column as {{ name }}, or name a file that holds the template"
            )
        self._variables = set(loaded)
        self.columns = sorted({*undeclared, *keys} - {WHOLE_ROW})
        """The columns that it names."""
        self.uses_whole_row = loaded.count(WHOLE_ROW) > len(keys)

    def fill(self, row: dict[str, Any]) -> str:
        cells = _Cells({name: _wrap(value) for name, value in row.items()})
        values: dict[str, Any] = {WHOLE_ROW: cells}
        for name in self._variables:
            if (column := find_column(row, name)) is not None:
                values[name] = cells[column]
        try:
            return self._template.render(values)
        except UndefinedError as error:
            message = f"the prompt template: {error}; the row has {', '.join(map(repr, row))}"
            raise RequestError(message) from None
        except Exception as error:  # A template computes with the row's values, so may raise any.
            raise RequestError(f"the prompt template: {type(error).__name__}: {error}") from None

    def extract_text(self, row: dict[str, Any]) -> str:
        """What the row itself adds to the prompt, without the words that all rows share."""
        used = {find_column(row, name) for name in self._variables.union(self.columns)}
        is_whole = self.uses_whole_row and WHOLE_ROW not in row
        return "\n".join(
            to_text(row[name]) for name in sorted(row, key=fold) if is_whole or name in used
        )


class MessagesColumn:
    """Takes a template's place where a column holds each row's chat, as a list or as JSON."""

    uses_whole_row = False

    def __init__(self, column: str) -> None:
        self.source = {"messages": column}
        self.columns = [column]

    def fill(self, row: dict[str, Any]) -> Messages:
        (name,) = self.columns
        if (column := find_column(row, name)) is None:
            raise RequestError(f"no column {name!r}; the row has {', '.join(map(repr, row))}")
        try:
            messages = from_json(row[column]) if isinstance(row[column], str) else row[column]
        except (ValueError, RecursionError):
            messages = None
        is_list = isinstance(messages, list) and messages
        if not (is_list and all(isinstance(each, dict) and "role" in each for each in messages)):
            raise RequestError(
                f'{column!r} is not a list of messages like {{"role": "user", "content": "Hi"}}'
            )
        # Parquet gives every message all the keys that any has, as nulls.
        return [
            {key: value for key, value in each.items() if value is not None or key == "content"}
            for each in messages
        ]

    def extract_text(self, row: dict[str, Any]) -> str:
        turns = (each for each in self.fill(row) if each["role"] != "system")
        return "\n".join(to_text(each.get("content")) for each in turns)


Template = PromptTemplate | MessagesColumn


def choose_template(prompt: str | None, messages: str | None) -> Template:
    if prompt is not None and messages is None:
        return PromptTemplate(prompt)
    if prompt is None and messages is not None:
        return MessagesColumn(messages)
    raise RequestError("give either --prompt or --messages")


class _PrintsAsJson:
    """Filters, `~` and `%` call `str` on a value, which would show it in Python's spelling."""

    def __str__(self) -> str:
        return to_text(_unwrap(self))


class _Null(str):
    """An empty text to filters, and none to tests and comparisons."""

    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        return other is None or super().__eq__(other)

    def __ne__(self, other: object) -> bool:
        return not self == other


class _Boolean(_PrintsAsJson, int):
    pass


class _List(_PrintsAsJson, list[Any]):
    pass


class _Dict(_PrintsAsJson, dict[str, Any]):
    pass


class _Cells(_Dict):
    def __missing__(self, name: str) -> Any:
        if not isinstance(name, str) or (column := find_column(self, name)) is None:
            raise KeyError(name)
        return self[column]


def _wrap(value: Any) -> Any:
    if isinstance(value, dict):
        return _Dict({key: _wrap(each) for key, each in value.items()})
    if isinstance(value, list):
        return _List(map(_wrap, value))
    if isinstance(value, bool):
        return _Boolean(value)
    return _Null() if value is None else value


def _unwrap(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _unwrap(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_unwrap, value))
    if isinstance(value, _Boolean):
        return bool(value)
    return None if isinstance(value, _Null) else value


def _on_plain_values(function: Any) -> Callable[..., Any]:
    return lambda *values, **options: function(*map(_unwrap, values), **options)


def _finalize(value: Any) -> Any:
    """Values that the template itself computes are printed as JSON too."""
    return to_text(_unwrap(value)) if isinstance(value, dict | list | bool | None) else value


class _Environment(ImmutableSandboxedEnvironment):
    def __init__(self) -> None:
        super().__init__(undefined=StrictUndefined, finalize=_finalize, keep_trailing_newline=True)
        for name in ("none", "true", "false", "boolean", "sameas", "string", "integer"):
            self.tests[name] = _on_plain_values(self.tests[name])
        self.policies["json.dumps_function"] = _on_plain_values(json.dumps)

    def getattr(self, obj: Any, attribute: str) -> Any:
        """`order.items` is the data under that key, where there is one, not the dict's method."""
        if isinstance(obj, dict) and attribute in obj:
            return obj[attribute]
        return super().getattr(obj, attribute)


def _row_keys(tree: nodes.Template) -> Iterable[str]:
    """The names in `row.name` and `row["name"]`."""
    whole_row = nodes.Name(WHOLE_ROW, "load")
    for attribute in tree.find_all(nodes.Getattr):
        if attribute.node == whole_row and not hasattr(dict, attribute.attr):
            yield attribute.attr
    for item in tree.find_all(nodes.Getitem):
        if item.node == whole_row and isinstance(item.arg, nodes.Const):
            yield str(item.arg.value)


_ENVIRONMENT = _Environment()
