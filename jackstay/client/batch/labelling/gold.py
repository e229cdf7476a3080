"""The column of right answers, read as the guide would have the model write them."""

from contextlib import suppress
from typing import Any

from jackstay.client.batch.labelling.labels import list_choices, list_properties
from jackstay.client.batch.template import find_column
from jackstay.client.batch.values import from_json, normalize_text, to_json_types, to_text
from jackstay.client.outputs import is_json
from jackstay.guides import Guide


class Gold:
    def __init__(self, column: str, guide: Guide | None) -> None:
        self.column = column
        self._is_json = is_json(guide)
        self._properties = list_properties(guide)
        self._choices = dict.fromkeys(list_choices(guide))
        self._choices_by_spelling: dict[str, list[str]] = {}
        for choice in self._choices:
            self._choices_by_spelling.setdefault(_spell(choice), []).append(choice)

    def read(self, row: Any) -> Any:
        """A row's right answer: a JSON value under a JSON guide, else text. None if it has none."""
        if not isinstance(row, dict) or (column := find_column(row, self.column)) is None:
            return None
        if not to_text(value := row[column]).strip():
            return None
        return self._as_json(value) if self._is_json else self._as_text(value)

    def hide(self, row: dict[str, Any]) -> dict[str, Any]:
        column = find_column(row, self.column)
        return {name: value for name, value in row.items() if name != column}

    def _as_text(self, value: Any) -> str:
        """A choice is also found in another spelling, and where pandas has turned 1 into 1.0."""
        text = to_text(value)
        if text in self._choices:
            return text
        spelling = _spell(text)
        for candidate in (spelling, spelling.removesuffix(".0")):
            if len(alike := self._choices_by_spelling.get(candidate, [])) == 1:
                return alike[0]
        return text.strip()

    def _as_json(self, value: Any) -> Any:
        """A bare value is that of the property named like the column, or of the only one."""
        names = list(self._properties)
        name = names[0] if len(names) == 1 else find_column(self._properties, self.column)
        types = _list_types(self._properties[name]) if name is not None else set()
        if isinstance(value, str):
            value = value.strip()
            with suppress(ValueError, RecursionError):
                # Spreadsheets and pandas write TRUE and True.
                is_boolean = value.lower() in ("true", "false")
                parsed = to_json_types(from_json(value.lower() if is_boolean else value))
                is_null = parsed is None and "null" in types
                is_text = types - {"null"} == {"string"} and not isinstance(parsed, dict)
                value = value if is_text and not is_null else parsed
        return value if name is None or isinstance(value, dict) else {name: value}


def _list_types(schema: Any) -> set[str]:
    """The JSON types that a property's schema names. "other" stands for any that is not known."""
    if not isinstance(schema, dict):
        return {"other"}
    if kind := schema.get("type"):
        return {kind} if isinstance(kind, str) else set(kind)
    if members := schema.get("enum"):
        return {{str: "string", type(None): "null"}.get(type(each), "other") for each in members}
    return {kind for each in schema.get("anyOf") or [None] for kind in _list_types(each)}


def _spell(label: str) -> str:
    return normalize_text(label).removesuffix(".")
